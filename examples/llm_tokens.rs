//! A budget of tokens: an estimate is charged up front, and the stream reports the real cost.

mod support;

use axum::body::Body;
use axum::extract::Path;
use axum::routing::get;
use axum::{Extension, Router};
use futures_util::StreamExt;
use tower_weir::*;

const ESTIMATE: u64 = 200;
const TOKENS_IN_A_CHUNK: u64 = 50;

async fn complete(Extension(meter): Extension<Meter>, Path(chunks): Path<usize>) -> Body {
    Body::from_stream(futures_util::stream::repeat(".").take(chunks).map(move |chunk| {
        meter.report("tokens", TOKENS_IN_A_CHUNK);
        Ok::<_, BoxError>(chunk)
    }))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let api_key = Key::header("authorization").or_refuse();
    let limits = RateLimitLayer::builder()
        .limit(Limit::new("requests", Quota::per_minute(60)).by(api_key.clone()).hidden())
        .limit(
            Limit::new("tokens", Quota::per_hour(1_000)).by(api_key).cost(|_| ESTIMATE).metered(),
        )
        .build()?;
    let tokens = limits.handle("tokens").ok_or("no such limit")?;
    let server =
        support::Demo::start(Router::new().route("/{chunks}", get(complete)).layer(limits)).await?;

    for chunks in [1, 6, 20, 1] {
        println!("Asking for {} tokens:", chunks * TOKENS_IN_A_CHUNK);
        server
            .show(server.get(&format!("/{chunks}")).header("authorization", "Bearer key-1"))
            .await?;
        println!("  {} left", tokens.peek("key-1").await?.remaining());
    }
    Ok(())
}
