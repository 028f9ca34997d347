//! The programs under test, written as a user would write them. They run in the child processes.

pub(crate) mod ledger;
pub(crate) mod outbox;
mod process;
pub(crate) mod publisher;
pub(crate) mod role;
