use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn create_result_strategy() -> impl Strategy<Value = Fate> {
    (0..4, any::<bool>()).prop_map(|(kind, retryable)| {
        let error = Error::refused("rejected").retryable(retryable);
        match kind {
            0 => Fate::Confirmed,
            1 => Fate::Refused(error),
            2 => Fate::NotSent(error),
            _ => Fate::InDoubt(error),
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_record_is_counted_once(results in prop::collection::vec(create_result_strategy(), 0..40)) {
        let find_indices = |predicate: fn(&Fate) -> bool| (0..results.len()).filter(|&i| predicate(&results[i])).collect::<Vec<_>>();
        let unconfirmed = find_indices(|result| result.error().is_some());
        let Err(failure) = BatchFailure::check(results.clone()) else {
            prop_assert!(unconfirmed.is_empty());
            return Ok(());
        };
        prop_assert_eq!(failure.succeeded() + failure.failed().len() + failure.unattempted().len(), results.len());
        prop_assert_eq!(failure.succeeded() + failure.to_republish().len(), results.len());
        prop_assert_eq!(failure.to_republish(), &unconfirmed);
        prop_assert_eq!(failure.failed(), find_indices(|result| matches!(result, Fate::Refused(_))));
        prop_assert_eq!(failure.in_doubt(), find_indices(|result| matches!(result, Fate::InDoubt(_))));
        prop_assert_eq!(failure.permanent(), find_indices(|result| result.error().is_some_and(|e| !e.is_retryable())));
        for index in 0..=results.len() {
            let is_in_doubt = unconfirmed.contains(&index).then(|| failure.in_doubt().contains(&index));
            prop_assert_eq!(failure.error_at(index).map(Error::is_in_doubt), is_in_doubt);
        }
        let error = Error::from(failure.clone());
        prop_assert_eq!(matches!(error, Error::PartialBatch(_)), failure.succeeded() > 0);
        prop_assert_eq!(error.is_in_doubt(), !failure.in_doubt().is_empty());
        prop_assert_eq!(error.is_retryable(), failure.permanent().len() < unconfirmed.len());
    }

    #[test]
    fn only_a_confirmation_replaces_a_result_in_doubt(resends in prop::collection::vec(create_result_strategy(), 0..6)) {
        let confirmed = resends.iter().any(|result| result.error().is_none());
        let mut result = Fate::InDoubt(Error::connection("the connection was lost"));
        resends.into_iter().for_each(|later| result.update(later));
        prop_assert_eq!(matches!(result, Fate::Confirmed), confirmed);
        prop_assert_eq!(matches!(result, Fate::InDoubt(_)), !confirmed);
    }
}

/// Prints the error and its sources, as `anyhow` does.
fn format_chain(error: &(dyn StdError + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}

#[derive(Debug)]
struct ClientError {
    text: &'static str,
    source: std::io::Error,
}

impl fmt::Display for ClientError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text)
    }
}

impl StdError for ClientError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.source)
    }
}

#[test]
fn an_error_chain_prints_each_cause_once() {
    for text in ["I/O error", "I/O error: broken pipe"] {
        let error = Error::connection("cannot send")
            .caused_by(ClientError { text, source: std::io::Error::other("broken pipe") });
        assert_eq!(format_chain(&error), "cannot send: I/O error: broken pipe");
        assert!(error.get_ref().unwrap().is::<ClientError>());

        let failure = BatchFailure::check(vec![Fate::Confirmed, Fate::NotSent(error)]).unwrap_err();
        for chain in [format_chain(&failure), format_chain(&Error::from(failure))] {
            assert_eq!(chain.split_once("record 1: ").unwrap().1, "cannot send: I/O error: broken pipe");
        }
    }
}

#[test]
fn only_a_timeout_is_a_timeout() {
    let timeout = Error::timeout("no response").in_doubt(true).context("sending");
    assert!(matches!(timeout, Error::Connection(_)) && timeout.is_timeout() && timeout.is_retryable());
    assert!(!Error::connection("the connection was reset").is_timeout());
    let failure = BatchFailure::check(vec![Fate::Confirmed, Fate::InDoubt(timeout)]).unwrap_err();
    assert!(Error::from(failure).is_timeout());
}
