mod support;
use support::*;

#[subscriber(Parcel)]
async fn load(parcel: &Parcel, Out(yard): Out<impl TransactionalPublisher, Yard>) -> Result<(), Error> {
    let scope = yard.begin().await?;
    scope.commit().await?;
    scope.message(&Label(parcel.0)).publish().await
    //~ E0382
    //~ `scope`
}

fn main() {}
