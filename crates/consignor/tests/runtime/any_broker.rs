//! A broker that is chosen at run time.

use crate::mock::{MockState, create_mock};
use crate::support::*;

#[subscriber(Job, reply)]
async fn reply(job: &Job) -> Done {
    Done { id: job.id }
}

async fn run_exactly_once(broker: AnyBroker) -> Result<(), Error> {
    let app = Consignor::new(AppInfo::new("app", "1"))
        .with_broker(broker, |b| b.include(reply).out_reply(TransactionalPublish).exactly_once().build());
    app.run_until(sleep_seconds(1)).await
}

#[tokio::test(start_paused = true)]
async fn a_converted_broker_keeps_its_settings_and_capabilities() {
    let memory = MemoryBroker::new();
    let broker = AnyBroker::from(memory.clone().rename(|name| format!("eu.{name}")));
    broker.publisher().publish_batch::<Job>(&create_jobs(2, 1)).await.unwrap();
    run_exactly_once(broker).await.unwrap();
    assert_eq!(list_ids(&memory, "eu.done"), [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn start_up_names_what_the_selected_broker_lacks() {
    for (lacks_transactions, remedy) in [(true, "outbox"), (false, "use `.transactional()`")] {
        let (broker, _) =
            create_mock(&MemoryBroker::new(), MockState { lacks_transactions, ..MockState::default() });
        let error = run_exactly_once(broker.into()).await.unwrap_err();
        assert!(matches!(error, Error::Invalid(_)) && error.to_string().contains(remedy), "{error}");
    }
}

#[test]
fn a_url_selects_the_broker_or_names_the_error() {
    let get_system = |url| AnyBroker::from_url(url).map(|broker| broker.core().transport().system());
    assert_eq!(get_system(" MEMORY:// ").unwrap(), "memory");
    for url in ["", "localhost:9092", "app:hunter2@host://"] {
        let error = get_system(url).unwrap_err().to_string();
        assert!(error.contains("must start with kafka://") && !error.contains("hunter2"), "{error}");
    }
    match get_system("redis+sentinel://localhost:26379/shop") {
        Ok(system) => assert!(cfg!(feature = "redis") && system == "redis", "{system}"),
        Err(error) => {
            assert!(!cfg!(feature = "redis") && error.to_string().contains("--features redis"), "{error}")
        }
    }
}
