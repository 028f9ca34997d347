//! Bisection of a rejected group commit.

use crate::error::Error;

/// Iterates over the groups to commit, so that a transaction which the broker rejects does not fail the others that
/// were merged with it.
///
/// It starts with one group of all transactions. After a commit fails, call [`handle_error`](Self::handle_error).
/// Nothing is allocated before the first split.
#[derive(Debug)]
pub struct Bisection<Group> {
    next_group: Option<Group>,
    /// The groups after `next_group`, in reverse order.
    later_groups: Vec<Group>,
}

/// What the caller does about a group whose commit failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum BisectionStep {
    /// Nothing: the two halves of the group are the next items.
    Split,
    /// Fail the group's transactions, and continue with the next group.
    FailGroup,
    /// The connection failed. Fail the group's transactions, and all remaining groups without an attempt.
    FailAll,
}

impl<Group> Bisection<Group> {
    /// Starts with `group` as the only item.
    pub fn new(group: Group) -> Self {
        Self { next_group: Some(group), later_groups: Vec::new() }
    }

    /// Handles the `error` from committing the last item. `split` returns that group's two parts in commit order, or
    /// `None` if it is indivisible.
    pub fn handle_error(
        &mut self,
        error: &Error,
        split: impl FnOnce() -> Option<(Group, Group)>,
    ) -> BisectionStep {
        if matches!(error, Error::Connection(_)) {
            return BisectionStep::FailAll;
        }
        // A group in doubt may be stored, and every further commit of its parts would store a duplicate.
        if !error.is_in_doubt()
            && let Some((first, second)) = split()
        {
            self.next_group = Some(first);
            self.later_groups.push(second);
            return BisectionStep::Split;
        }
        BisectionStep::FailGroup
    }
}

impl<Group> Iterator for Bisection<Group> {
    type Item = Group;

    fn next(&mut self) -> Option<Group> {
        self.next_group.take().or_else(|| self.later_groups.pop())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bisection_isolates_the_rejected_transaction_and_preserves_order() {
        let mut bisection = Bisection::new(&[0, 1, 2, 3, 4, 5, 6, 7][..]);
        let mut committed = Vec::new();
        let mut failed = Vec::new();
        while let Some(group) = bisection.next() {
            let split = || (group.len() > 1).then(|| group.split_at(group.len() / 2));
            if !group.contains(&2) {
                committed.push(group);
            } else if bisection.handle_error(&Error::refused("denied"), split) == BisectionStep::FailGroup {
                failed.push(group);
            }
        }
        assert_eq!(committed, [&[0, 1][..], &[3], &[4, 5, 6, 7]]);
        assert_eq!(failed, [[2]]);
    }

    #[test]
    fn a_group_is_not_split_in_doubt_or_after_a_connection_error() {
        let get_step = |error| Bisection::new(()).handle_error(&error, || unreachable!());
        assert_eq!(get_step(Error::refused("denied").in_doubt(true)), BisectionStep::FailGroup);
        assert_eq!(get_step(Error::connection("lost")), BisectionStep::FailAll);
    }
}
