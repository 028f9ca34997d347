mod support;
use support::*;

async fn send(publisher: MemoryPublisher) -> Result<(), Error> {
    publisher.publish(&Parcel(1)).await
    //~ `TopicType`
}

fn main() {}
