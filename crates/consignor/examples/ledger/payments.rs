//! The payments to import: generated, or read from JSON Lines.

use std::collections::HashMap;
use std::path::Path;

use consignor::Topic;
use serde::de::{Error as _, Unexpected};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

#[derive(Clone, Serialize, Deserialize, Topic)]
#[topic("payments")]
pub(crate) struct Payment {
    #[serde(deserialize_with = "deserialize_identifier")]
    pub(crate) id: String,
    #[serde(deserialize_with = "deserialize_identifier")]
    pub(crate) from: String,
    #[serde(deserialize_with = "deserialize_identifier")]
    pub(crate) to: String,
    /// In cents.
    pub(crate) amount: u64,
}

/// Accepts a string or an integer, because exported files use both for ids and accounts.
fn deserialize_identifier<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    match Value::deserialize(input)? {
        Value::String(text) if !text.is_empty() => Ok(text),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        _ => Err(D::Error::invalid_value(
            Unexpected::Other("id or account"),
            &"a non-empty string or an integer",
        )),
    }
}

pub(crate) fn generate(count: u64) -> Vec<Payment> {
    let account = |n: u64| format!("account-{:04}", n % 5000);
    let payment = |n: u64| Payment {
        id: format!("p-{n}"),
        from: account(n * 31),
        to: account(n * 57 + 1),
        amount: 100 + n * 7919 % 90_000,
    };
    (0..count).map(payment).collect()
}

/// Reads the whole file before anything is published, so that an invalid line imports nothing.
pub(crate) fn read(path: &Path) -> Result<Vec<Payment>, String> {
    let file = path.display();
    let text = std::fs::read_to_string(path)
        .map_err(|error| format!("cannot read {file} as UTF-8 text: {error}"))?;
    let mut payments = Vec::new();
    let mut lines_by_id = HashMap::new();
    for (line_number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let payment = match line.trim_start().chars().next() {
            None => continue,
            Some(_) if line.trim_end().contains("}\r") => {
                Err("its lines end in CR alone; save it with LF or CRLF".into())
            }
            Some('{') => serde_json::from_str::<Payment>(line)
                .map_err(|error| error.to_string().replace(" line 1 column", " column")),
            Some(_) => Err("this is not a JSON object".into()),
        };
        let payment = payment.map_err(|cause| {
            format!(
                "{file}, line {line_number}: {cause}. Each line is one payment, with its amount in whole cents: \
                 {{\"id\": 1, \"from\": \"alice\", \"to\": \"bob\", \"amount\": 1250}}"
            )
        })?;
        if let Some(first_line_number) = lines_by_id.insert(payment.id.clone(), line_number) {
            return Err(format!(
                "{file}, line {line_number}: line {first_line_number} already has the id {:?}; give each payment a unique id",
                payment.id
            ));
        }
        payments.push(payment);
    }
    if payments.is_empty() { Err(format!("{file} has no payments")) } else { Ok(payments) }
}
