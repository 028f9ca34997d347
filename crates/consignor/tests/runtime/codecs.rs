//! The codecs other than JSON.

use consignor::testing::TestApp;
use consignor::{Decode, Headers, MessagePack, OrTombstone, Protobuf, Raw};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Clone, PartialEq, prost::Message, Serialize, Deserialize)]
struct Price {
    #[prost(uint64, tag = "1")]
    cents: u64,
}

#[derive(Topic)]
#[topic("proto", message = Option<Price>, codec = OrTombstone<Protobuf>)]
struct Proto;

#[derive(Topic)]
#[topic("packed", message = Price, codec = MessagePack)]
struct PackedPrices;

#[derive(Topic)]
#[topic("bytes", message = Vec<u8>, codec = Raw)]
struct Bytes;

#[tokio::test(start_paused = true)]
async fn each_codec_encodes_its_standard_format_and_decodes_it() {
    #[subscriber(Proto)]
    async fn record_input(price: &Option<Price>, State(recorder): State<Recorder<Option<Price>>>) {
        recorder.push(price.clone());
    }
    let recorder = Recorder::default();
    let test =
        TestApp::start(|broker| create_app(&broker, recorder.clone(), |b| b.include(record_input).build()))
            .await
            .unwrap();
    let prices = [Some(Price { cents: 150 }), Some(Price { cents: 0 }), None];
    test.publisher().publish_batch::<Proto>(&prices).await.unwrap();
    test.publisher().publish::<PackedPrices>(&Price { cents: 7 }).await.unwrap();
    test.publisher().publish::<Bytes>(&vec![0, 0xff]).await.unwrap();
    test.idle().await.unwrap();

    let payloads =
        |topic| Vec::from_iter(test.broker().messages(topic).into_iter().map(|message| message.payload));
    assert_eq!(payloads("proto"), [Some(vec![0x08, 0x96, 0x01]), Some(vec![]), None]);
    assert_eq!(payloads("packed"), [Some(b"\x81\xa5cents\x07".to_vec())]);
    assert_eq!(recorder.to_vec(), prices);
    assert_eq!(test.published::<PackedPrices>().unwrap(), [Price { cents: 7 }]);
    assert_eq!(test.published::<Bytes>().unwrap(), [[0, 0xff]]);
}

#[test]
fn malformed_message_pack_is_an_error() {
    let decode = |payload: Option<&[u8]>| {
        <MessagePack as Decode<serde_json::Value>>::decode(payload, Headers::default())
    };
    let deep = vec![0x91; 100_000];
    let huge_array = b"\xdd\xff\xff\xff\xff";
    let huge_text = b"\xdb\xff\xff\xff\xff";
    for payload in
        [Some(&deep[..]), Some(huge_array), Some(huge_text), Some(b"{\"json\": 1}"), Some(b""), None]
    {
        assert!(decode(payload).is_err());
    }
}
