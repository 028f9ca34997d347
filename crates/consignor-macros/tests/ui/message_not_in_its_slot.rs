mod support;
use support::*;

#[subscriber(Parcel)]
async fn load(parcel: &Parcel, Out(yard): Out<impl TransactionalPublisher, Yard>) -> Result<(), Error> {
    let scope = yard.begin().await?;
    scope.message(parcel).publish().await?;
    //~ `Parcel` may not be published through the slot `Yard`
    //~ add it to `#[publishes(..)]` on `Yard`, or write `impl PublishedThrough<Yard> for Parcel {}`
    scope.commit().await
}

fn main() {}
