//! Where a sandbox can be, and the ways from one state to another. `docs/architecture.md` has the
//! diagram.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::clock;

/// A sandbox's task has its VM in `V` and its snapshot in `S`. Without those it is only the name of
/// a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State<V = (), S = ()> {
    Running(V),
    /// Saved because it was idle. It counts as running, and the next request wakes it.
    Hibernated(S),
    /// Saved in the middle of its work, with its files unflushed. It counts as running, and is
    /// woken at once, in a new VMM or on another node.
    Spilled(S),
    Paused(S),
    /// It has ended, or is another node's.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Pause,
    Resume,
    Hibernate,
    Spill,
    Wake,
    RollBack,
    End,
}

impl<V, S> State<V, S> {
    /// The state that `transition` leads to from this one, or `None` if it is not legal here.
    pub fn after(&self, transition: Transition) -> Option<State> {
        Some(match (self, transition) {
            (Self::Gone, _) => return None,
            (Self::Running(_) | Self::Hibernated(_), Transition::Pause) => State::Paused(()),
            (Self::Running(_), Transition::Hibernate) => State::Hibernated(()),
            (Self::Running(_), Transition::Spill) => State::Spilled(()),
            (Self::Paused(_), Transition::Resume)
            | (Self::Hibernated(_) | Self::Spilled(_), Transition::Wake)
            | (_, Transition::RollBack) => State::Running(()),
            (_, Transition::End) => State::Gone,
            _ => return None,
        })
    }

    pub fn vm(&self) -> Option<&V> {
        if let Self::Running(vm) = self { Some(vm) } else { None }
    }

    pub fn snapshot(&self) -> Option<&S> {
        match self {
            Self::Hibernated(saved) | Self::Spilled(saved) | Self::Paused(saved) => Some(saved),
            Self::Running(_) | Self::Gone => None,
        }
    }

    /// How a record says that it is in this state from now on, if that is one with no VM.
    pub fn saved_phase(&self) -> Option<Phase> {
        match self {
            Self::Hibernated(_) => Some(Phase::Hibernated { working: false }),
            Self::Spilled(_) => Some(Phase::Hibernated { working: true }),
            Self::Paused(_) => Some(Phase::Paused { at: clock::now() }),
            Self::Running(_) | Self::Gone => None,
        }
    }
}

/// A [`State`] as records store it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// `vm` names the VMM, its disk and its memory view.
    Running {
        vm: String,
        /// When its envd was found not to answer.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        unresponsive_since: Option<Timestamp>,
    },
    Paused {
        at: Timestamp,
    },
    /// It has no VM, and counts as running. One that is `working` is [`State::Spilled`].
    Hibernated {
        working: bool,
    },
}

impl Phase {
    pub fn running(vm: &str) -> Self {
        Self::Running { vm: vm.to_owned(), unresponsive_since: None }
    }

    /// The state of a sandbox that has `snapshot` and no VM. If its record names a VM, it is gone.
    pub fn with_snapshot<V, S>(&self, snapshot: S) -> State<V, S> {
        match self {
            Self::Hibernated { working: false } => State::Hibernated(snapshot),
            Self::Hibernated { working: true } => State::Spilled(snapshot),
            Self::Paused { .. } => State::Paused(snapshot),
            Self::Running { .. } => State::Gone,
        }
    }
}
