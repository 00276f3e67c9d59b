//! Sets of CPU features that guests are held to, so that their memory can move between models.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// In ECX of the CPUID leaves 0x1 and 0x8000_0001.
const VMX: u32 = 1 << 5;
const SVM: u32 = 1 << 2;

/// A level of the x86-64 psABI, with AES, PCLMULQDQ and RDRAND besides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Serialize, Deserialize)]
pub enum Baseline {
    #[serde(rename = "x86-64-v2")]
    V2,
    #[serde(rename = "x86-64-v3")]
    V3,
    #[serde(rename = "x86-64-v4")]
    V4,
}

impl FromStr for Baseline {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_value(text.to_lowercase().replace('_', "-").into())
            .map_err(|_| "expected x86-64-v2, x86-64-v3 or x86-64-v4")
    }
}

impl fmt::Display for Baseline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "x86-64-v{}", *self as u8 + 2)
    }
}

fn bits(numbers: &[u32]) -> u32 {
    numbers.iter().fold(0, |mask, bit| mask | 1 << bit)
}

/// What a template keeps of the registers of one CPUID leaf.
fn leaf(leaf: u32, subleaf: u32, kept: &[(&str, u32)]) -> Value {
    let modifier = |&(register, kept): &(&str, u32)| {
        let bitmap = format!("{kept:032b}").replace('1', "x");
        json!({"register": register, "bitmap": format!("0b{bitmap}")})
    };
    json!({
        "leaf": format!("{leaf:#x}"), "subleaf": format!("{subleaf:#x}"),
        "flags": u8::from(matches!(leaf, 0x7 | 0xd)),
        "modifiers": kept.iter().map(modifier).collect::<Value>(),
    })
}

/// The CPU template of an x86-64 guest. Even without a baseline it hides VMX and SVM: they would
/// open the host's code for nested virtualisation to the guest, and no snapshot holds their state.
pub(crate) fn firecracker_template(baseline: Option<Baseline>, has_leaf_7_1: bool) -> Value {
    let only_nesting =
        || vec![leaf(0x1, 0, &[("ecx", !VMX)]), leaf(0x8000_0001, 0, &[("ecx", !SVM)])];
    json!({"cpuid_modifiers": baseline.map_or_else(only_nesting, |it| it.leaves(has_leaf_7_1))})
}

impl Baseline {
    /// A feature of it that a host lacks, by the kernel's names.
    pub(crate) fn lacking(self, features: &BTreeSet<String>) -> Option<&'static str> {
        let levels =
            ["sse4_2 aes", "avx avx2 bmi1 bmi2 fma", "avx512f avx512bw avx512cd avx512dq avx512vl"];
        let mut needed = levels[..=self as usize].iter().flat_map(|level| level.split(' '));
        needed.find(|name| !features.contains(*name))
    }

    /// Nothing for a level that QEMU cannot emulate.
    pub fn qemu_cpu(self) -> Option<String> {
        let v2 = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+lahf-lm,+aes,+pclmulqdq,+rdrand";
        match self {
            Self::V2 => Some(v2.to_owned()),
            Self::V3 => Some(format!("{v2},+avx,+avx2,+bmi1,+bmi2,+f16c,+fma,+abm,+movbe,+xsave")),
            Self::V4 => None,
        }
    }

    /// The leaves that hide all else that a program could come to rely on. What the kernel
    /// needs for its mitigations stays. `has_leaf_7_1` is of the host.
    fn leaves(self, has_leaf_7_1: bool) -> Vec<Value> {
        let from = |level, numbers: &[u32]| if self >= level { bits(numbers) } else { 0 };
        let (v3, v4) = (Self::V3, Self::V4);
        // FMA, MOVBE, AVX and F16C.
        let leaf_1 = !bits(&[12, 22, 28, 29]) | from(v3, &[12, 22, 28, 29]);
        // FSGSBASE, TSC_ADJUST, SMEP, ERMS, INVPCID, SMAP and two quirks; BMI and AVX2; AVX-512.
        let leaf_7 = bits(&[0, 1, 6, 7, 9, 10, 13, 20])
            | from(v3, &[3, 5, 8])
            | from(v4, &[16, 17, 28, 30, 31]);
        let mitigations = bits(&[10, 26, 27, 28, 29, 30, 31]);
        let registers = bits(&[0, 1]) | from(v3, &[2]) | from(v4, &[5, 6, 7]);
        // LZCNT; SSE4a, misaligned SSE, XOP, FMA4, TBM and MWAITX.
        let extended = !bits(&[5, 6, 7, 11, 16, 21, 29]) | from(v3, &[5]);
        let mut leaves = vec![
            leaf(0x1, 0, &[("ecx", leaf_1 & !VMX)]),
            leaf(0x7, 0, &[("ebx", leaf_7), ("ecx", 0), ("edx", mitigations)]),
            leaf(0xd, 0, &[("eax", registers)]),
            leaf(0xd, 1, &[("eax", bits(&[0])), ("ecx", 0)]),
            leaf(0x8000_0001, 0, &[("ecx", extended & !SVM)]),
        ];
        leaves.extend(has_leaf_7_1.then(|| leaf(0x7, 1, &[("eax", 0), ("edx", 0)])));
        leaves
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_template_offers_nested_virtualisation() {
        for baseline in [None, Some(Baseline::V2), Some(Baseline::V3), Some(Baseline::V4)] {
            let template = firecracker_template(baseline, true);
            let leaves = template["cpuid_modifiers"].as_array().unwrap();
            for (number, bit) in [("0x1", 5), ("0x80000001", 2)] {
                let ecx = &leaves.iter().find(|it| it["leaf"] == number).unwrap()["modifiers"][0];
                let bitmap = ecx["bitmap"].as_str().unwrap();
                assert_eq!(ecx["register"], "ecx");
                assert_eq!(bitmap.chars().rev().nth(bit), Some('0'), "{baseline:?} {number}");
                assert!(baseline.is_some() || bitmap.matches('x').count() == 31);
            }
        }
    }
}
