//! The keys with which a client leaves a process's terminal, and lets the process run on.

use crate::error::{Error, Result};

#[derive(Clone)]
pub(crate) struct DetachKeys {
    keys: Vec<u8>,
    /// How many of them were the last input. Those are held back.
    matched: usize,
}

impl DetachKeys {
    /// Such as `ctrl-a,d`. The default is Docker's.
    pub(crate) fn parse(text: Option<&str>) -> Result<Self> {
        let text = text.filter(|text| !text.is_empty()).unwrap_or("ctrl-p,ctrl-q");
        let key =
            |name: &str| match (name.as_bytes(), name.strip_prefix("ctrl-").map(str::as_bytes)) {
                (&[key], _) => Some(key),
                (b"DEL", _) => Some(0x7f),
                (_, Some(&[key @ (b'@' | b'['..=b'_' | b'a'..=b'z')])) => Some(key & 0x1f),
                _ => None,
            };
        let keys = text.split(',').map(key).collect::<Option<_>>();
        let keys =
            keys.ok_or_else(|| Error::invalid(format!("Invalid detach keys ({text:.64})")))?;
        Ok(Self { keys, matched: 0 })
    }

    /// Returns what is for the process, and whether the client has then detached.
    pub(crate) fn filter(&mut self, input: &[u8]) -> (Vec<u8>, bool) {
        let mut passed = Vec::with_capacity(input.len());
        for &byte in input {
            if byte != self.keys[self.matched] {
                passed.extend(&self.keys[..std::mem::take(&mut self.matched)]);
            }
            match byte == self.keys[self.matched] {
                true if self.matched + 1 == self.keys.len() => return (passed, true),
                true => self.matched += 1,
                false => passed.push(byte),
            }
        }
        (passed, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_sequence_detaches() {
        let mut keys = DetachKeys::parse(Some("ctrl-a,d")).unwrap();
        assert_eq!(keys.filter(b"d\x01"), (b"d".to_vec(), false));
        assert_eq!(keys.filter(b"x\x01\x01"), (b"\x01x\x01".to_vec(), false));
        assert_eq!(keys.filter(b"dlost"), (Vec::new(), true));
        assert!(DetachKeys::parse(Some("ctrl-1")).err().unwrap().message.contains("ctrl-1"));
    }
}
