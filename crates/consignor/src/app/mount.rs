//! Registering a handler, and binding its outputs.

use std::marker::PhantomData;
use std::sync::Arc;

use consignor_transport::{AckInCommit, Broker};

use crate::consumer::{OutputBinding, SubscriptionBuilder, create_worker_factory};
use crate::handler::{Definition, FromState, Handle, Input, Replies};
use crate::producer::Producer;
use crate::publish::{
    OutSlot, Outgoing, Policy, Publish, Reply, SameCommit, Slot, Slots, TransactionalPublisher,
};

/// Collects the handler registrations for one broker in [`Consignor::with_broker`](crate::Consignor::with_broker).
#[doc(alias = "Registry")]
pub struct Mounts<B, S = ()> {
    pub(super) broker: B,
    pub(super) state: Arc<S>,
    pub(super) subscriptions: Vec<SubscriptionBuilder>,
}

impl<B: Broker, S> Mounts<B, S> {
    /// Registers a handler. Each of its slots then needs an [`out`](Mount::out).
    // The slots' types are inferred backwards from the `.out(..)` calls. One that is missing is thus an inference
    // error, which prints the name of the type parameter, so that name states the remedy.
    pub fn include<D, Parameters, R, AddAnOutCallForEachSlot>(
        &mut self,
        definition: D,
    ) -> Mount<'_, B, AddAnOutCallForEachSlot::Unbound>
    where
        D: Definition<Parameters, Needs: FromState<S>, Mode: 'static>,
        AddAnOutCallForEachSlot: Slots,
        D::Handler: Handle<D::In, R, AddAnOutCallForEachSlot>,
        D::In: Input,
        R: Replies<D::Mode>,
    {
        let subscriber = definition.build();
        let handler = (subscriber.create_handler)(FromState::from_state(&self.state));
        let producer = Producer::get_shared(self.broker.core());
        let builder = self.subscriptions.push_mut(SubscriptionBuilder {
            topic: subscriber.inlet.topic,
            settings: subscriber.settings,
            reply: OutputBinding::new("replies", producer.clone(), R::TOPIC.into_iter().collect()),
            slots: Vec::new(),
            expected_slot_count: AddAnOutCallForEachSlot::COUNT,
            worker_factory: create_worker_factory::<_, D::In, R, AddAnOutCallForEachSlot, D::Mode>(
                handler,
                subscriber.inlet.decode,
            ),
            producer,
        });
        Mount { builder, broker: &self.broker, last_slot: None, _types: PhantomData }
    }
}

/// A handler registration. `Unbound` lists the slots that still need an [`out`](Self::out), and `Last` is what
/// `transform`, `transactional` and `exactly_once` apply to: the slot or the replies that were bound last.
#[doc(alias = "Registration")]
pub struct Mount<'a, B, Unbound, Last = Reply<Publish>> {
    builder: &'a mut SubscriptionBuilder,
    broker: &'a B,
    last_slot: Option<usize>,
    _types: PhantomData<fn(Unbound, Last)>,
}

impl<'a, B, M: OutSlot, W, Rest, Last> Mount<'a, B, (Slot<M, W>, Rest), Last> {
    /// Binds the handler's next slot to a policy.
    pub fn out(self, _marker: M, policy: W) -> Mount<'a, B, Rest, Slot<M, W>>
    where
        W: Policy<B>,
    {
        let mut binding = OutputBinding::new(
            M::NAME,
            Producer::get_shared(policy.select_broker(self.broker)),
            M::TOPICS.to_vec(),
        );
        let last_slot = Some(self.builder.slots.len());
        binding.is_transactional = W::TRANSACTIONAL;
        self.builder.slots.push(binding);
        Mount { builder: self.builder, broker: self.broker, last_slot, _types: PhantomData }
    }
}

impl<'a, B, Unbound, Last> Mount<'a, B, Unbound, Last> {
    /// Binds the replies to a policy: [`Publish`] by default.
    pub fn out_reply<W: Policy<B>>(self, policy: W) -> Mount<'a, B, Unbound, Reply<W>> {
        let reply = &mut self.builder.reply;
        reply.producer = Producer::get_shared(policy.select_broker(self.broker));
        reply.is_transactional &= W::TRANSACTIONAL;
        Mount { builder: self.builder, broker: self.broker, last_slot: None, _types: PhantomData }
    }

    /// Requires that the input's ack is inside the commit of these records. On a slot, scopes must then end in
    /// [`commit_and_ack`](crate::TransactionScope::commit_and_ack).
    pub fn exactly_once(mut self) -> Self
    where
        B: AckInCommit,
        Last: SameCommit,
    {
        let binding = self.get_last_binding();
        binding.is_transactional = true;
        binding.is_exactly_once = true;
        self
    }

    /// Ends the chain. This is optional.
    pub fn build(self) {}

    fn get_last_binding(&mut self) -> &mut OutputBinding {
        match self.last_slot {
            Some(index) => &mut self.builder.slots[index],
            None => &mut self.builder.reply,
        }
    }

    fn add_transform<D>(mut self, transform: impl Fn(&mut Outgoing<'_, D>) + Send + Sync + 'static) -> Self {
        self.get_last_binding().hooks.push(Arc::new(move |record| transform(&mut record.restrict_access())));
        self
    }
}

impl<B, Unbound, W> Mount<'_, B, Unbound, Reply<W>> {
    /// Publishes all replies of a call in one transaction, and acks the input only if that commits: inside the
    /// same commit where the broker can do so safely, else after it.
    pub fn transactional(mut self) -> Self
    where
        W: TransactionalPublisher,
    {
        self.get_last_binding().is_transactional = true;
        self
    }

    /// Runs a function on each reply, before the app's publish layers.
    pub fn transform(self, transform: impl Fn(&mut Outgoing<'_>) + Send + Sync + 'static) -> Self {
        self.add_transform(transform)
    }
}

impl<B, Unbound, M: OutSlot, W> Mount<'_, B, Unbound, Slot<M, W>> {
    /// Runs a function on each plain publish through the slot, before the app's publish layers. It does **not**
    /// run on a transaction's messages.
    pub fn transform(
        self,
        transform: impl Fn(&mut Outgoing<'_, M::Destination>) + Send + Sync + 'static,
    ) -> Self {
        self.add_transform(transform)
    }
}

/// Has no implementation. It only turns a misplaced setting into an error that names the remedy.
#[diagnostic::on_unimplemented(
    message = "a subscription's settings go on its handler, not after `include(..)`",
    label = "move this inside `include(..)`",
    note = "write `b.include(handler.group(\"name\"))`"
)]
pub trait MisplacedSetting {}

macro_rules! reject_settings {
    ($($setting:ident($($argument:ident)?))*) => {
        #[doc(hidden)]
        impl<B, Unbound, Last> Mount<'_, B, Unbound, Last> {$(
            pub fn $setting(self $(, $argument: impl Sized)?) -> Self where B: MisplacedSetting {
                self
            }
        )*}
    };
}

reject_settings! {
    batch(_size) linger(_linger) group(_name) start_at(_start) workers(_workers) unordered() retry(_backoff)
    circuit_breaker(_circuit_breaker) timeout(_timeout) dead_letter(_dead_letter)
}
