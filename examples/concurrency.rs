//! A rate limit outside a concurrency limit with a fair queue: one tenant floods, another gets through.

mod support;

use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::routing::get;
use tower::ServiceBuilder;
use tower_weir::*;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let report = async |Path(tenant): Path<String>| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        tenant
    };
    let tenant = Key::path_param("tenant");
    let in_flight = ConcurrencyLimitLayer::builder(3)
        .per_key(tenant.clone(), 2)
        .queue(4, Duration::from_secs(1));
    // The rate goes first, so that a request that is over it takes no place in the queue.
    let limits = ServiceBuilder::new()
        .layer(RateLimitLayer::keyed(tenant, Quota::per_minute(100)))
        .layer(in_flight.build()?);
    let server =
        support::Demo::start(Router::new().route("/{tenant}", get(report)).layer(limits)).await?;

    let paths = ["/noisy"; 8].into_iter().chain(["/quiet"; 2]);
    server.show_all(paths.map(|path| server.get(path))).await
}
