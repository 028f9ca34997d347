//! Consume-side middleware.

use crate::support::*;

struct Tracer(&'static str, Recorder<String>);

impl Middleware for Tracer {
    async fn call(&self, ctx: &Context<'_>, next: Next<'_>) -> Vec<HandlerOutcome> {
        self.1.push(format!("{} before {} of {}/{}", self.0, ctx.messages().len(), ctx.topic(), ctx.group()));
        let outcomes = next.run().await;
        self.1.push(format!(
            "{} after {} acks",
            self.0,
            outcomes.iter().filter(|outcome| outcome.is_ack()).count()
        ));
        outcomes
    }
}

#[tokio::test(start_paused = true)]
async fn middleware_wraps_single_and_batch_handlers_from_the_outside_in() {
    #[subscriber(Job)]
    async fn single(_: &Job) {}
    #[subscriber(Job)]
    async fn batch(_: &[Job]) {}
    for (in_batches, count) in [(false, 1), (true, 3)] {
        let broker = create_broker(create_jobs(count, 1)).await;
        let recorder = Recorder::default();
        let app = create_app(&broker, (), |b| {
            if in_batches { b.include(batch).build() } else { b.include(single).build() }
        });
        run_until_drained(
            &broker,
            app.middleware(Tracer("outer", recorder.clone())).middleware(Tracer("inner", recorder.clone())),
        )
        .await;
        let before = |name| format!("{name} before {count} of jobs/app");
        let after = |name| format!("{name} after {count} acks");
        assert_eq!(recorder.to_vec(), [before("outer"), before("inner"), after("inner"), after("outer")]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_is_published_only_if_the_middleware_returns_the_ack() {
    struct Override;
    impl Middleware for Override {
        async fn call(&self, ctx: &Context<'_>, next: Next<'_>) -> Vec<HandlerOutcome> {
            match (ctx.messages()[0].position().minor, ctx.messages()[0].attempt()) {
                (0, _) => vec![HandlerOutcome::ack()],
                (1, _) => next.run().await.iter().map(|_| HandlerOutcome::reject("overridden")).collect(),
                (2, 1) => std::panic::resume_unwind(Box::new("oops")),
                _ => next.run().await,
            }
        }
    }
    #[subscriber(Job, reply)]
    async fn reply_done(job: &Job) -> Done {
        Done { id: job.id }
    }
    let broker = create_broker(create_jobs(3, 1)).await;
    run_until_drained(
        &broker,
        create_app(&broker, (), |b| b.include(reply_done).build()).middleware(Override),
    )
    .await;
    assert_eq!((list_ids(&broker, "done"), list_ids(&broker, DEAD_LETTER_TOPIC)), (vec![2], vec![1]));
}
