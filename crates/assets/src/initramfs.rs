//! The initramfs: a `newc` cpio archive that depends on nothing but its members' content.
//!
//! It is not compressed, because unpacking costs a guest more time than reading it does.

const DIRECTORY: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const DATA: u32 = 0o100_644;
const CHAR_DEVICE: u32 = 0o020_600;
const CONSOLE: (u64, u64) = (5, 1);

type Files<'a> = Vec<(&'a str, Vec<u8>)>;

/// envd loads the modules in the order of their file names.
pub fn build(
    envd: &[u8],
    [modules, on_demand]: [Files; 2],
    bash: &[u8],
    busybox: &[u8],
) -> Vec<u8> {
    let mut cpio = Cpio::default();
    cpio.add("init", PROGRAM, envd);
    for dir in ["dev", "modules", "tools", "tools/bin", "tools/modules"] {
        cpio.add(dir, DIRECTORY, &[]);
    }
    cpio.entry("dev/console", CHAR_DEVICE, CONSOLE, &[]);
    for (index, (name, content)) in modules.iter().enumerate() {
        cpio.add(&format!("modules/{index:02}-{name}.ko"), DATA, content);
    }
    for (name, content) in on_demand {
        cpio.add(&format!("tools/modules/{name}"), PROGRAM, &content);
    }
    cpio.add("tools/bin/bash", PROGRAM, bash);
    cpio.add("tools/bin/busybox", PROGRAM, busybox);
    cpio.add("TRAILER!!!", 0, &[]);
    cpio.bytes
}

#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    inodes: u64,
}

impl Cpio {
    fn add(&mut self, name: &str, mode: u32, content: &[u8]) {
        self.entry(name, mode, (0, 0), content);
    }

    fn entry(&mut self, name: &str, mode: u32, (major, minor): (u64, u64), content: &[u8]) {
        self.inodes += 1;
        let (size, name_size) = (content.len() as u64, name.len() as u64 + 1);
        // Inode, mode, owner, group, links, time, size, the device it is on, the device it is,
        // name size, checksum.
        let fields = [self.inodes, mode.into(), 0, 0, 1, 0, size, 0, 0, major, minor, name_size, 0];
        let fields = fields.map(|field| format!("{field:08x}")).concat();
        for part in [format!("070701{fields}{name}\0").as_bytes(), content] {
            self.bytes.extend_from_slice(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }
}
