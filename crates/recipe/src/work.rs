//! What a build asks of its VM for one instruction.

use coppice_protocol::api::StringMap;
use serde::Serialize;

/// As JSON, this is the part of a step's cache key that does not come from files.
#[derive(Debug, Serialize)]
pub enum Work {
    Run(Run),
    Copy(Copy),
    Folder {
        path: String,
        owner: String,
    },
    /// Makes an account of this name, unless there is one.
    Account(String),
}

#[derive(Debug, Serialize)]
pub struct Run {
    pub argv: Vec<String>,
    pub env: StringMap,
    pub user: String,
    pub cwd: Option<String>,
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mount {
    /// Empty for a secret that is only a variable.
    pub target: String,
    pub what: Mounted,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Mounted {
    Secret {
        id: String,
        variable: Option<String>,
        is_required: bool,
        /// Its mode, uid and gid.
        access: [String; 3],
    },
    /// An empty folder, whose content is not kept.
    Scratch,
    Memory,
    Files(Copy),
}

impl Mounted {
    pub fn files(&self) -> Option<&Copy> {
        if let Self::Files(copy) = self { Some(copy) } else { None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Copy {
    /// Where paths are looked for: in this stage, or else in this upload, or else in the context.
    #[serde(skip)]
    pub stage: Option<usize>,
    #[serde(skip)]
    pub upload: Option<String>,
    pub sources: Vec<Source>,
    /// It ends in `/` if it must be a folder.
    pub to: String,
    /// Without one, files of a stage keep theirs, and others are root's.
    pub owner: Option<String>,
    /// Octal or symbolic, as for `chmod`.
    pub mode: Option<String>,
    pub excludes: Vec<String>,
    pub keeps_parents: bool,
    /// An `ADD` takes URLs, and unpacks archives that come from no URL.
    pub is_add: bool,
    /// Whether archives are unpacked, if the instruction says.
    pub unpacks: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Source {
    /// It may have wildcards.
    Path(String),
    Text {
        name: String,
        content: String,
        expands: bool,
    },
    Url {
        url: String,
        checksum: Option<String>,
    },
}
