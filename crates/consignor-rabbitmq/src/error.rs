//! Classification of the server's reply codes, and the adapter's common errors.

use std::time::Duration;

use consignor_transport::Error;
use lapin::ErrorKind;

/// Authentication failed, or access to an exchange or a queue is denied.
pub(crate) const ACCESS_REFUSED: u16 = 403;
/// An exchange or a queue is missing, or a queue's node is down.
pub(crate) const NOT_FOUND: u16 = 404;
/// Another connection owns this exclusive queue.
pub(crate) const RESOURCE_LOCKED: u16 = 405;
/// A declaration differs from the existing entity, a message is too large, or the consumer timeout has expired.
pub(crate) const PRECONDITION_FAILED: u16 = 406;
/// The virtual host is missing or forbidden, or a limit on connections is reached.
pub(crate) const NOT_ALLOWED: u16 = 530;

/// The server's reply text, if it closed the channel or the connection with `code`.
pub(crate) fn get_reply_text(error: &lapin::Error, code: u16) -> Option<&str> {
    match error.kind() {
        ErrorKind::ProtocolError(error) if error.get_id() == code => Some(error.get_message().as_str()),
        _ => None,
    }
}

/// Whether an exchange or a queue does not exist, as opposed to being unavailable.
pub(crate) fn is_missing_entity(error: &lapin::Error) -> bool {
    get_reply_text(error, NOT_FOUND).is_some_and(|text| text.starts_with("NOT_FOUND - no "))
}

/// The server's `max_message_size`, if `error` reports that a message exceeded it. A client cannot query that limit.
pub(crate) fn parse_size_limit(error: &lapin::Error) -> Option<usize> {
    let text =
        get_reply_text(error, PRECONDITION_FAILED)?.strip_prefix("PRECONDITION_FAILED - message size ")?;
    text.rsplit(' ').next()?.parse().ok()
}

/// Whether the server closed the channel on receiving a publish, and so ignored all later frames on it.
pub(crate) fn is_rejected_publish(error: &lapin::Error) -> bool {
    is_missing_entity(error)
        || get_reply_text(error, ACCESS_REFUSED).is_some()
        || parse_size_limit(error).is_some()
}

/// Converts any error of the client. The caller decides whether the operation is in doubt.
pub(crate) fn classify_error(error: lapin::Error) -> Error {
    if is_missing_entity(&error) {
        // The next attempt declares the missing entity again.
        Error::topology("an exchange or a queue does not exist on RabbitMQ").retryable(true).caused_by(error)
    } else if get_reply_text(&error, ACCESS_REFUSED).is_some() {
        Error::refused("RabbitMQ denies access; check the user's permissions").caused_by(error)
    } else if parse_size_limit(&error).is_some() {
        // The close may have failed other records too. The next attempt knows the limit, and omits the oversized
        // record.
        Error::refused("RabbitMQ closed the channel because a message exceeded max_message_size")
            .retryable(true)
            .caused_by(error)
    } else {
        Error::connection("the connection or channel to RabbitMQ failed").caused_by(error)
    }
}

pub(crate) fn create_unroutable_error(exchange: &str) -> Error {
    Error::topology(format!(
        "no queue is bound to the exchange {exchange:?} for this message's routing key, so the message was not stored"
    ))
    .retryable(true)
}

pub(crate) fn create_deleted_error(exchange: &str) -> Error {
    Error::topology(format!("the exchange {exchange:?} was deleted since it was declared")).retryable(true)
}

pub(crate) fn create_blocked_error() -> Error {
    Error::connection("RabbitMQ blocks publishers until its memory or disk alarm clears")
}

/// `operation` ends with the type of `destination`, as in "send to exchange". `setting` names `timeout`.
pub(crate) fn create_timeout_error(
    operation: &str,
    destination: &str,
    setting: &str,
    timeout: Duration,
) -> Error {
    Error::timeout(format!("RabbitMQ {operation} {destination:?} timed out ({setting} = {timeout:?})"))
}

/// Converts an access-denied error to `None`, for an optional step.
pub(crate) fn ignore_access_denied<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Refused(_)) => Ok(None),
        result => result.map(Some),
    }
}

/// Returns true if `result` is a success, and false if its error satisfies `is_expected`.
pub(crate) fn check_success<T>(
    result: lapin::Result<T>,
    is_expected: fn(&lapin::Error) -> bool,
) -> Result<bool, Error> {
    match result {
        Ok(_) => Ok(true),
        Err(error) if is_expected(&error) => Ok(false),
        Err(error) => Err(classify_error(error)),
    }
}
