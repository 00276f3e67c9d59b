//! Gets the kernel that the engines boot out of the forms that kernels are shipped in.

use std::io::{self, Read};

use crate::arch::KernelFormat;

const MAX_UNPACKED: u64 = 1 << 30;

pub fn bootable(file: &[u8], format: KernelFormat) -> io::Result<Vec<u8>> {
    match format {
        KernelFormat::X86Elf => {
            let image = decompress(bzimage_payload(file).unwrap_or(file))?;
            const EM_X86_64: [u8; 2] = [62, 0];
            let good = image.starts_with(b"\x7fELF") && field(&image, 18) == Some(EM_X86_64);
            good.then_some(image)
                .ok_or("it is neither an x86-64 vmlinux nor a bzImage packed with zstd, gzip or xz")
        }
        KernelFormat::Arm64Image => {
            let image = decompress(file)?;
            (field(&image, 56) == Some(*b"ARMd")).then_some(image).ok_or("it is not an arm64 Image")
        }
    }
    .map_err(io::Error::other)
}

/// See "The Linux/x86 Boot Protocol" in the kernel's documentation.
fn bzimage_payload(file: &[u8]) -> Option<&[u8]> {
    if field(file, 0x202)? != *b"HdrS" {
        return None;
    }
    let setup_sectors = match *file.get(0x1f1)? {
        0 => 4,
        count => usize::from(count),
    };
    let offset = u32::from_le_bytes(field(file, 0x248)?) as usize;
    let length = u32::from_le_bytes(field(file, 0x24c)?) as usize;
    file.get((setup_sectors + 1) * 512 + offset..)?.get(..length)
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Unpacks one stream, since a kernel's is followed by its size. Other data passes unchanged.
pub fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let reader: Box<dyn Read> = match bytes {
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::new(bytes)?.single_frame()),
        [0x1f, 0x8b, ..] => Box::new(flate2::read::GzDecoder::new(bytes)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(lzma_rust2::XzReader::new(bytes, false)),
        _ => Box::new(bytes),
    };
    let mut plain = Vec::new();
    if reader.take(MAX_UNPACKED).read_to_end(&mut plain)? as u64 == MAX_UNPACKED {
        return Err(io::Error::other("it unpacks to 1 GiB or more"));
    }
    Ok(plain)
}

#[cfg(test)]
pub mod tests {
    use std::io::Write;

    use super::*;

    /// Passes for a kernel of either architecture.
    pub fn kernel() -> Vec<u8> {
        let mut image = vec![7; 4096];
        image[..4].copy_from_slice(b"\x7fELF");
        image[18..20].copy_from_slice(&[62, 0]);
        image[56..60].copy_from_slice(b"ARMd");
        image
    }

    pub fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    /// With the options of the kernel's own build.
    fn xz(bytes: &[u8]) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let mut xz = std::process::Command::new("xz");
        xz.args(["--check=crc32", "--x86", "--lzma2", "--stdout"]).arg(file.path());
        xz.output().expect("xz-utils is installed").stdout
    }

    fn bzimage(stream: &[u8]) -> Vec<u8> {
        let length = u32::try_from(stream.len() + 4).unwrap();
        let mut file = vec![0; 3 * 512 + 100];
        file[0x1f1] = 2;
        file[0x202..0x206].copy_from_slice(b"HdrS");
        file[0x248] = 100;
        file[0x24c..0x250].copy_from_slice(&length.to_le_bytes());
        [&file, stream, &4096u32.to_le_bytes(), b"the decompressor"].concat()
    }

    #[test]
    fn finds_the_kernel_in_each_packing() {
        let kernel = kernel();
        let zstd = zstd::encode_all(&kernel[..], 1).unwrap();
        for file in [bzimage(&zstd), bzimage(&gzip(&kernel)), bzimage(&xz(&kernel)), kernel.clone()]
        {
            assert_eq!(bootable(&file, KernelFormat::X86Elf).unwrap(), kernel);
        }
        for file in [gzip(&kernel), kernel.clone()] {
            assert_eq!(bootable(&file, KernelFormat::Arm64Image).unwrap(), kernel);
        }
    }

    #[test]
    fn refuses_anything_else() {
        let mut other_machine = kernel();
        other_machine[18] = 183;
        let cut_short = bzimage(&gzip(&kernel()))[..1650].to_vec();
        for file in [vec![], other_machine, cut_short, bzimage(b"BZh91AY&SY")] {
            let error = bootable(&file, KernelFormat::X86Elf).unwrap_err();
            assert!(error.to_string().contains("neither an x86-64 vmlinux"), "{error}");
        }
        let error = bootable(b"MZ", KernelFormat::Arm64Image).unwrap_err();
        assert_eq!(error.to_string(), "it is not an arm64 Image");
    }
}
