//! The result of a subcommand.

/// Each discriminant is the process's exit status.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Complete = 0,
    Failed = 1,
    Partial = 3,
}

impl Outcome {
    /// `has_progress` is true if at least one item was processed, or is in doubt.
    pub(crate) fn new(is_complete: bool, has_progress: bool) -> Self {
        if is_complete {
            Self::Complete
        } else if has_progress {
            Self::Partial
        } else {
            Self::Failed
        }
    }
}
