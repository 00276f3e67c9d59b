//! A short run without libFuzzer: the same mutations of the seeds every time.

use std::panic;

/// Gives each target a test with that many mutations.
macro_rules! tests {
    ($($target:ident: $count:literal,)*) => {$(
        #[test]
        fn $target() {
            check(coppice_fuzz::$target::run, &coppice_fuzz::$target::seeds(), $count);
        }
    )*};
}

tests! {
    layer: 5000,
    writable_log: 1000,
    connect: 10_000,
    image_tar: 10_000,
    image_layer: 2000,
    copy_tar: 2000,
    disk_diff: 5000,
    dns: 10_000,
    greeting: 10_000,
    names: 10_000,
    packet_log: 10_000,
    package_index: 10_000,
    recording_tar: 2000,
    request: 10_000,
}

/// Values at which lengths, counts and offsets tend to go wrong.
const EDGES: [u64; 10] = [0, 1, 0x7f, 0x80, 512, 4096, 0xffff, 0xffff_ffff, 1 << 63, u64::MAX];
const WORDS: [&[u8]; 9] =
    [b"..", b"/", b".", b"\n", b"\r\n", b"-", b".wh.", b"77777777777", b"\xc0\0"];

/// A xorshift generator.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        usize::try_from(self.0 >> 32).expect("32 bits") % limit
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }
}

/// Runs a target on its seeds, which it must accept, and then on `count` mutations of them.
fn check(run: fn(&[u8]) -> bool, seeds: &[Vec<u8>], count: usize) {
    for (number, seed) in seeds.iter().enumerate() {
        assert!(run(seed), "seed {number} is refused");
    }
    // Layers and tars are mostly padding, so changes go near where a seed's bytes vary.
    let varied = |seed: &Vec<u8>| (1..seed.len()).filter(|&at| seed[at] != seed[at - 1]).collect();
    let places: Vec<Vec<usize>> = seeds.iter().map(varied).collect();
    let mut random = Random(0x9E37_79B9_7F4A_7C15);
    let mut accepted = 0;
    for number in 0..count {
        let seed = number % seeds.len();
        let mut input = seeds[seed].clone();
        for _ in 0..=random.below(3) {
            let at = (random.pick(&places[seed]) + random.below(4)).saturating_sub(2);
            let other = random.pick(seeds);
            mutate(&mut input, at, other, &mut random);
        }
        match panic::catch_unwind(|| run(&input)) {
            Ok(is_accepted) => accepted += usize::from(is_accepted),
            Err(_) => panic!("mutation {number} fails: b\"{}\"", input.escape_ascii()),
        }
    }
    // Otherwise the mutations stop at the first check, or reach none.
    assert!((count / 100..count).contains(&accepted), "{accepted} of {count} are accepted");
}

fn mutate(input: &mut Vec<u8>, at: usize, other: &[u8], random: &mut Random) {
    let at = at.min(input.len());
    let width = 1 << random.below(4);
    let piece = &other[random.below(other.len())..];
    let piece = &piece[..piece.len().min(1 + random.below(32))];
    let mut overwrite = |bytes: &[u8]| input[at..].iter_mut().zip(bytes).for_each(|(a, b)| *a = *b);
    match random.below(12) {
        0 => overwrite(&random.pick(&EDGES).to_le_bytes()[..width]),
        1 => overwrite(&random.pick(&EDGES).to_be_bytes()[8 - width..]),
        2 | 3 => overwrite(WORDS[random.below(WORDS.len())]),
        4 | 5 => overwrite(piece),
        6 => drop(input.splice(at..at, piece.iter().copied())),
        7 => drop(input.drain(at..input.len().min(at + width))),
        8 => input.truncate(at),
        _ => input.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << random.below(8)),
    }
}
