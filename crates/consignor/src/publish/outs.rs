//! A handler's slots as a tuple.

use super::out_slot::OutSlot;
use super::policy::Publishes;
use super::publisher_inner::PublisherInner;
use super::slot::{OutEntry, Slot};

/// The slots of a hand-written handler: a tuple of up to six [`OutEntry`]s.
pub struct Outs<T>(#[doc(hidden)] pub T);

impl<T> Outs<T> {
    /// Returns the slot with the marker `M`.
    #[inline]
    pub fn get<M, Index>(&self, _marker: M) -> &Slot<M, T::Wire>
    where
        T: SlotLookup<M, Index>,
    {
        self.0.get_slot()
    }
}

/// The position of a slot in a tuple.
pub struct SlotIndex<const INDEX: usize>;

/// Finds a slot by its marker. The compiler infers the index, which prevents the impls from overlapping.
#[diagnostic::on_unimplemented(
    message = "this handler has no slot `{M}`",
    note = "bound an entry by `OutEntry<{M}>`"
)]
pub trait SlotLookup<M, Index> {
    type Wire;

    fn get_slot(&self) -> &Slot<M, Self::Wire>;
}

/// The publishers of one worker's slots, in the order of the `.out(..)` calls.
pub struct SlotPublishers(pub(crate) std::vec::IntoIter<PublisherInner>);

/// The slots argument of a handler, which each worker builds from its publishers.
pub trait Slots: Sized + Send + Sync + 'static {
    /// The slots as a type-level list, from which each `.out(..)` call removes the head.
    type Unbound;
    const COUNT: usize;

    fn from_publishers(publishers: &mut SlotPublishers) -> Option<Self>;
}

impl Slots for () {
    type Unbound = ();
    const COUNT: usize = 0;

    fn from_publishers(_: &mut SlotPublishers) -> Option<()> {
        Some(())
    }
}

impl<M: OutSlot, W: Publishes> Slots for Slot<M, W> {
    type Unbound = ();
    const COUNT: usize = 1;

    fn from_publishers(publishers: &mut SlotPublishers) -> Option<Self> {
        publishers.0.next().map(Self::new)
    }
}

macro_rules! type_list {
    () => { () };
    ($first:ident $($rest:ident)*) => { ($first, type_list!($($rest)*)) };
}

macro_rules! impl_slot_lookup {
    ([$($entry:ident)*] $index:tt $selected:ident) => {
        impl<M, $($entry),*> SlotLookup<M, SlotIndex<$index>> for ($($entry,)*)
        where
            $selected: OutEntry<M>,
        {
            type Wire = $selected::Wire;

            #[inline]
            fn get_slot(&self) -> &Slot<M, Self::Wire> {
                self.$index.slot()
            }
        }
    };
}

macro_rules! impl_slots_for_tuples {
    ($($all:tt: [$($index:tt $entry:ident)*],)*) => {$(
        impl<$($entry: Slots),*> Slots for Outs<($($entry,)*)> {
            type Unbound = type_list!($($entry)*);
            const COUNT: usize = 0 $(+ $entry::COUNT)*;

            fn from_publishers(publishers: &mut SlotPublishers) -> Option<Self> {
                Some(Outs(($($entry::from_publishers(publishers)?,)*)))
            }
        }
        $(impl_slot_lookup!($all $index $entry);)*
    )*};
}

impl_slots_for_tuples! {
    [A]: [0 A],
    [A B]: [0 A 1 B],
    [A B C]: [0 A 1 B 2 C],
    [A B C D]: [0 A 1 B 2 C 3 D],
    [A B C D E]: [0 A 1 B 2 C 3 D 4 E],
    [A B C D E F]: [0 A 1 B 2 C 3 D 4 E 5 F],
}
