//! The message types that every implementation exchanges.

use serde::{Deserialize, Serialize};

use crate::matrix::Variant;

/// About 100 bytes of JSON, or 10 KB with a note.
#[derive(Clone, Debug, Serialize, Deserialize, ruststream::Outgoing)]
pub struct Order {
    pub id: u64,
    /// The key, in the variants that have one.
    pub customer: String,
    pub sku: String,
    pub quantity: u64,
    pub amount: u64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub note: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub id: u64,
}

/// A debit or a credit.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub id: u64,
    pub amount: u64,
}

impl Order {
    pub fn create_sample(id: u64, variant: Variant) -> Self {
        Self {
            id,
            customer: format!("customer-{:06}", if variant == Variant::HotKey { 0 } else { id }),
            sku: format!("sku-{:08}", id % 9_973),
            quantity: id % 7,
            amount: 100 + id,
            note: "n".repeat(if variant == Variant::Large { 9_900 } else { 0 }),
        }
    }

    pub fn to_receipt(&self) -> Receipt {
        Receipt { id: self.id }
    }

    pub fn to_entry(&self) -> Entry {
        Entry { id: self.id, amount: self.amount }
    }
}
