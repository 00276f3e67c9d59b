//! Paths that both ends must agree on.

use std::path::{Component, Path, PathBuf};

/// In a node's data folder, for clients on its host: where it listens, and the operator's key.
pub const URL_FILE: &str = "url";
pub const KEY_FILE: &str = "api-key";

/// Relative, with no `.`, and with no `..` that would climb out. No link is followed.
pub fn normalise(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_below_its_root() {
        for (path, clean) in [("/a/./b/", "a/b"), ("a/../../b", "b"), ("..", "")] {
            assert_eq!(normalise(path.as_ref()), Path::new(clean));
        }
    }
}
