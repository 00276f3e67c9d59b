use crate::error::{Error, Result};

pub(crate) const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;

/// A path from the root, with no `.` or `..` left in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path<'a>(Vec<&'a [u8]>);

impl<'a> Path<'a> {
    /// A leading slash is optional. `..` cancels the name before it, and there must be one.
    pub fn parse(text: &'a [u8]) -> Result<Self> {
        if text.len() > MAX_PATH {
            return Err(Error::Invalid("the path is longer than 4095 bytes"));
        }
        let mut path = Vec::new();
        for name in names(text) {
            if name == b".." {
                path.pop().ok_or(Error::Escape)?;
            } else {
                path.push(check_name(name)?);
            }
        }
        Ok(Self(path))
    }

    /// None for the root.
    pub fn names(&self) -> &[&'a [u8]] {
        &self.0
    }
}

pub(crate) fn names(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

pub(crate) fn check_name(name: &[u8]) -> Result<&[u8]> {
    if name.len() > MAX_NAME {
        Err(Error::Invalid("a name in the path is longer than 255 bytes"))
    } else if name.contains(&0) {
        Err(Error::Invalid("the path contains a NUL byte"))
    } else {
        Ok(name)
    }
}
