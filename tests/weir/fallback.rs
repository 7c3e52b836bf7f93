//! Doing less, or answering from elsewhere, instead of refusing.

use axum::{Extension, Router};
use futures_util::future::join_all;
use tower::{Layer, ServiceExt, service_fn};
use tower_weir::*;

use crate::support::*;

pub(crate) fn telling() -> Router {
    Router::new().fallback(async |degraded: Option<Extension<Degraded>>| {
        tokio::time::sleep(ms(100)).await;
        degraded.map_or("full", |degraded| degraded.0.0.reason().as_str())
    })
}

async fn three_at_once(app: Router) -> Vec<String> {
    join_all((0..3).map(async |_| text(send(&app, get("/")).await).await)).await
}

#[tokio::test(start_paused = true)]
async fn every_layer_can_degrade_or_fall_back() {
    let queued = || ConcurrencyLimitLayer::builder(1).queue(1, ms(50));
    let expected = ["full", "timed_out", "queue_full"];
    assert_eq!(three_at_once(telling().layer(queued().degrade().build().unwrap())).await, expected);
    let spare = || {
        telling().layer(axum::middleware::map_response(async |response| {
            (http::StatusCode::ACCEPTED, response as axum::response::Response)
        }))
    };
    assert_eq!(
        three_at_once(telling().layer(queued().build().unwrap().fallback(spare()))).await,
        expected
    );

    let paced = RateLimitLayer::new(Quota::per_second(1).paced(secs(1)));
    let app = telling().layer(paced.clone().fallback(spare()));
    assert_eq!(
        timed(&app, [get("/"), get("/"), get("/")]).await,
        [(200, 100), (200, 1_100), (202, 100)]
    );
    assert_eq!((paced.snapshot().admitted, paced.snapshot().refused), (2, 1));

    let breaker =
        CircuitBreakerLayer::builder().window(secs(1), 1).build().unwrap().fallback(spare());
    assert_eq!(
        statuses(&handlers().layer(breaker), [get("/").with("x-status", "500"), get("/")]).await,
        [500, 202]
    );
}

#[tokio::test]
async fn a_set_up_mistake_is_never_passed_on() {
    let keyless = || {
        RateLimitLayer::builder().limit(Limit::new("ip", Quota::per_second(1)).by(Key::peer_ip()))
    };
    assert_eq!(
        status(&handlers().layer(keyless().degrade().build().unwrap()), get("/")).await,
        500
    );
    assert_eq!(
        status(&handlers().layer(keyless().build().unwrap().fallback(handlers())), get("/")).await,
        500
    );
}

#[tokio::test]
async fn a_service_that_is_not_http_can_fall_back_too() {
    let layer = RateLimitLayer::keyed(Key::from_fn(|n: &u32| *n), Quota::per_hour(1));
    let service = layer
        .fallback(service_fn(async |_| Ok::<_, BoxError>(0)))
        .layer(service_fn(async |n| Ok::<_, BoxError>(n * 2)));
    assert_eq!(
        [service.clone().oneshot(4).await.unwrap(), service.oneshot(4).await.unwrap()],
        [8, 0]
    );
}

#[cfg(feature = "all")]
#[tokio::test(start_paused = true)]
async fn rules_and_clients_fall_back_too_and_a_breaker_degrades() {
    let spare = || Router::new().fallback(async || http::StatusCode::ACCEPTED);
    let rules = crate::rules::rules("[[rate]]\nname = 'a'\nquota = '1/h'");
    let app = handlers().layer(rules::RulesLayer::new(&rules).unwrap().fallback(spare()));
    assert_eq!(statuses(&app, ["/"; 2].map(get)).await, [200, 202]);

    let client =
        RateLimitLayer::new(Quota::per_hour(1)).outbound().fallback(spare()).layer(handlers());
    for expected in [200, 202] {
        assert_eq!(client.clone().oneshot(get("/")).await.unwrap().status(), expected);
    }

    let breaker = CircuitBreakerLayer::builder().window(secs(1), 1).degrade().build().unwrap();
    status(&handlers().layer(breaker.clone()), get("/").with("x-status", "500")).await;
    assert_eq!(text(send(&telling().layer(breaker), get("/")).await).await, "breaker_open");
}

#[tokio::test(start_paused = true)]
async fn a_layer_degrades_while_its_fallback_is_off() {
    let layer = ConcurrencyLimitLayer::builder(2).degrade().build().unwrap();
    let app = telling().layer(layer.fallback(handlers()).while_firing(&Alert::new()));
    assert_eq!(three_at_once(app).await, ["full", "full", "too_many_in_flight"]);
}

#[tokio::test]
async fn a_degraded_call_to_an_upstream_still_has_its_meter() {
    let limit = Limit::new("tokens", Quota::per_hour(1)).metered();
    let layer = RateLimitLayer::builder().limit(limit).degrade().build().unwrap().outbound();
    let client = layer.layer(service_fn(async |request: http::Request<_>| {
        let (meter, degraded) =
            (request.extensions().get::<Meter>(), request.extensions().get::<Degraded>());
        Ok::<_, BoxError>(http::Response::new(format!(
            "{} {}",
            meter.is_some(),
            degraded.is_some()
        )))
    }));
    for expected in ["true false", "true true"] {
        assert_eq!(text(client.clone().oneshot(get("/")).await.unwrap()).await, expected);
    }
}
