//! While a breaker is open, serves each page's last good response from a cache.

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::handler::HandlerWithoutStateExt;
use axum::http::{StatusCode, Uri};
use axum::{Extension, Router};
use moka::sync::Cache;
use tower_weir::*;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // Only what is the same for every caller may be cached by its path.
    let cache = Cache::<String, String>::builder()
        .max_capacity(10_000)
        .time_to_live(Duration::from_secs(3_600))
        .build();
    let is_down = Arc::new(AtomicBool::new(false));

    let (remembered, database_is_down) = (cache.clone(), is_down.clone());
    let fresh = async move |uri: Uri| {
        if database_is_down.load(Relaxed) {
            return Err((StatusCode::INTERNAL_SERVER_ERROR, "the database is down"));
        }
        let page = format!("prices for {}", uri.path());
        remembered.insert(uri.path().to_owned(), page.clone());
        Ok(page)
    };
    let stale = async move |uri: Uri, Extension(Degraded(rejection)): Extension<Degraded>| {
        cache.get(uri.path()).map(|page| format!("{page} (stale)")).ok_or(rejection)
    };
    let breaker = CircuitBreakerLayer::builder().window(Duration::from_secs(10), 3).build()?;
    let app = Router::new().fallback(fresh).layer(breaker.fallback(stale.into_service()));

    let server = support::Demo::start(app).await?;
    server.show(server.get("/tea")).await?;
    is_down.store(true, Relaxed);
    for path in ["/tea", "/tea", "/tea", "/coffee"] {
        server.show(server.get(path)).await?;
    }
    Ok(())
}
