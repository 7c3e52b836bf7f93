//! Our layers beside tower-http's, in either order.

use axum::Router;
use http::StatusCode;
use tower::ServiceBuilder;
use tower_http::compression::CompressionLayer;
use tower_http::cors::CorsLayer;
use tower_http::timeout::TimeoutLayer;
use tower_http::trace::TraceLayer;
use tower_weir::*;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn they_stack_with_cors_trace_compression_and_timeout() {
    macro_rules! in_either_order {
        ($($theirs:expr),+) => {$(
            let (permits, rates) = (ConcurrencyLimitLayer::new(5), || RateLimitLayer::new(Quota::per_hour(1)));
            let page = || Router::new().fallback(async || "text ".repeat(100));
            let outside = page().layer(ServiceBuilder::new().layer($theirs).layer(rates()).layer(permits.clone()));
            let inside = page().layer(ServiceBuilder::new().layer(rates()).layer(permits.clone()).layer($theirs));
            for app in [outside, inside] {
                for expected in [200, 429] {
                    let response = send(&app, get("/").with("accept-encoding", "gzip")).await;
                    assert_eq!(response.status(), expected, stringify!($theirs));
                    assert!(!axum::body::to_bytes(response.into_body(), 1_000).await.unwrap().is_empty());
                }
            }
            assert_eq!(permits.limiter().in_flight(), 0);
        )+};
    }
    in_either_order!(
        CorsLayer::permissive(),
        TraceLayer::new_for_http(),
        CompressionLayer::new(),
        TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, secs(1))
    );
}
