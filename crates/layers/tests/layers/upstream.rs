//! The wrappers that upstream puts around a layer, and a layer that upstream wrote.

use std::{
    fs::{self, File},
    io::{Cursor, Read},
    path::Path,
    sync::Arc,
};

use crate::common::{BLOCK, Store, pattern, read, skip};
use coppice_layers::{
    Layer, Source, Stack,
    zfile::{self, Codec},
};
use sha2::{Digest, Sha256};

fn compress(original: &Vec<u8>, codec: Codec, block_size: u32) -> Vec<u8> {
    let mut out = Cursor::new(Vec::new());
    zfile::compress(original, &mut out, codec, block_size).expect("a ZFile");
    out.into_inner()
}

/// Bytes that no codec can shrink.
fn noise(len: usize) -> Vec<u8> {
    (0u32..).flat_map(|n| Sha256::digest(n.to_le_bytes())).take(len).collect()
}

fn wrap_in_tar(payload: &[u8], pax: bool) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_ustar();
    header.set_size(if pax { 0 } else { payload.len() as u64 });
    if pax {
        archive.append_pax_extensions([("size", payload.len().to_string().as_bytes())])?;
    }
    archive.append_data(&mut header, "overlaybd.commit", payload)?;
    archive.into_inner()
}

#[test]
fn zfiles_round_trip() {
    let mixed = [pattern(1, 50_000), noise(40_001), vec![0; 9000]].concat();
    for codec in [Codec::Lz4, Codec::Zstd] {
        for (block_size, len) in
            [(4096, mixed.len()), (32768, mixed.len()), (4096, 8192), (4096, 0)]
        {
            let original = mixed[..len].to_vec();
            let reader = zfile::Reader::open(Box::new(compress(&original, codec, block_size)));
            let reader = reader.unwrap();
            assert_eq!(reader.size(), len as u64);
            for (from, to) in [(0, len), (len / 3, len / 2), (len, len)] {
                let mut buf = vec![0xEE; to - from];
                reader.read_at(&mut buf, from as u64).unwrap();
                assert!(buf == original[from..to]);
            }
            let past_the_end = reader.read_at(&mut [0], len as u64).unwrap_err();
            assert_eq!(past_the_end.kind(), std::io::ErrorKind::UnexpectedEof);
        }
    }
}

#[test]
fn wrappers_are_recognised_by_content() {
    let (store, data) = (Store::new(), pattern(1, 5 * BLOCK));
    let bare = fs::read(store.dir.file(store.layer(1 << 20, &data))).unwrap();
    let (lz4, zstd) = (compress(&bare, Codec::Lz4, 4096), compress(&bare, Codec::Zstd, 8192));
    for payload in [bare, lz4, zstd] {
        let [pax, plain] = [true, false].map(|pax| wrap_in_tar(&payload, pax).unwrap());
        for blob in [pax, plain, payload] {
            let stack = Stack::new(vec![Arc::new(Layer::open("L", blob).unwrap())]).unwrap();
            assert!(read(data.len(), |buf| stack.read_at(buf, 0)) == data);
        }
    }
}

#[test]
fn a_changed_or_cut_blob_gives_an_error_or_the_right_data() {
    let (store, data) = (Store::new(), pattern(1, BLOCK));
    let bare = fs::read(store.dir.file(store.layer(1 << 20, &data))).unwrap();
    for codec in [Codec::Lz4, Codec::Zstd] {
        let intact = wrap_in_tar(&compress(&bare, codec, 4096), true).unwrap();
        for at in 0..intact.len() {
            let mut changed = intact.clone();
            changed[at] ^= 1 << (at % 8);
            for blob in [changed, intact[..at].to_vec()] {
                let mut buf = vec![0; BLOCK];
                let stack = Layer::open("L", blob).and_then(|l| Stack::new(vec![Arc::new(l)]));
                match stack.and_then(|stack| stack.read_at(&mut buf, 0)) {
                    Ok(()) => assert!(buf == data, "byte {at}"),
                    Err(error) => assert!(error.to_string().starts_with("layer L is damaged")),
                }
            }
        }
    }
}

/// `baselayers/ext4_64.tar.gz` of containerd/overlaybd at 063821f, kept beside the repository.
#[test]
fn upstreams_base_layer_decodes_to_its_hashes() {
    let sample = "../../../shared/data/overlaybd/ext4_64.tar.gz";
    let Ok(file) = File::open(Path::new(env!("CARGO_MANIFEST_DIR")).join(sample)) else {
        return skip(&format!("no upstream layer at {sample}"));
    };
    let mut blob = Vec::new();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(file));
    archive.entries().unwrap().next().unwrap().unwrap().read_to_end(&mut blob).unwrap();
    assert_eq!(
        hex::encode(Sha256::digest(&blob)),
        "c3a417552a6cf9ffa959b541850bab7d7f08f4255425bf8b48c85f7b36b378d9"
    );

    let reader = zfile::Reader::open(Box::new(blob.clone())).unwrap();
    assert_eq!(reader.size(), 541_937_664);
    let mut hash = Sha256::new();
    for offset in (0..reader.size()).step_by(1 << 20) {
        let mut buf = vec![0; (reader.size() - offset).min(1 << 20) as usize];
        reader.read_at(&mut buf, offset).unwrap();
        hash.update(buf);
    }
    assert_eq!(
        hex::encode(hash.finalize()),
        "799dbd74cbcfbd7f37611057130b20fda0e1e671280df97cc3a05d73620d5ac7"
    );

    let layer = Layer::open("ext4_64", blob).unwrap();
    assert_eq!(layer.id().unwrap().to_string(), "c02fb491b4d449048684a014d032af78");
    let stack = Stack::new(vec![Arc::new(layer)]).unwrap();
    assert_eq!(stack.size(), 64 << 30);
    assert_eq!(read(2, |buf| stack.read_at(buf, 1080)), [0x53, 0xEF], "ext4's magic number");
}
