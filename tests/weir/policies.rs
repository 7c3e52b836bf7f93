//! Plans, exemptions, outcomes, meters and shadows, through the layer.

use std::iter::repeat_with;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::{Extension, Router};
use futures_util::StreamExt;
use http_body_util::BodyExt;
use tower_weir::*;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn plans_give_each_customer_a_quota_and_its_headers() {
    let plans = Plans::by(Key::header("x-plan"))
        .plan("paid", Quota::per_minute(5))
        .plan("staff", Quota::unlimited())
        .otherwise(Quota::per_minute(2));
    let layer = layer_of([Limit::new("plan", plans).by(by_user())]);
    let (app, handle) = (app(&layer), layer.handle("plan").unwrap());
    for (plan, passes, policy) in
        [("free", 2, r#""plan";q=2;w=60"#), ("paid", 5, r#""plan";q=5;w=60"#), ("staff", 6, "")]
    {
        let request = || user(plan).with("x-plan", plan);
        assert_eq!(passing(&app, 6, request).await, passes);
        assert_eq!(header(&send(&app, request()).await, "ratelimit-policy"), policy);
    }
    assert_eq!(handle.keys_held(), 2);
    assert_eq!(passing(&app, 6, || user("free").with("x-plan", "paid")).await, 3);
    handle.set_plan_quota("paid", Quota::per_minute(7)).unwrap();
    assert_eq!(passing(&app, 6, || user("paid").with("x-plan", "paid")).await, 2);
    assert!(handle.set_plan_quota("gold", Quota::unlimited()).is_err());
}

#[tokio::test(start_paused = true)]
async fn a_quota_can_come_from_an_extension() {
    let plans = Plans::from_extension().otherwise(Quota::per_day(1));
    let app = app(&layer_of([Limit::new("billing", plans).by(by_user())]));
    assert_eq!(passing(&app, 5, || user("a").holding(Quota::per_month(3).billing_day(9))).await, 3);
    assert_eq!(passing(&app, 5, || user("b")).await, 1);
    assert_eq!(status(&app, user("c").holding(Quota::per_month(3).billing_day(0))).await, 500);
}

#[tokio::test(start_paused = true)]
async fn exempt_requests_pass_and_store_no_key() {
    let layer = RateLimitLayer::builder()
        .limit(Limit::new("ip", Quota::per_hour(1)).by(Key::peer_ip()))
        .exempt(|request| request.uri.path() == "/health")
        .exempt_addresses(ClientIp::peer(), ["10.0.0.0/8"])
        .build()
        .unwrap();
    let app = app(&layer);
    assert_eq!(passing(&app, 100, || get("/").sent_by("10.1.1.1")).await, 100);
    assert_eq!(passing(&app, 5, || get("/health")).await, 5);
    assert_eq!(layer.handle("ip").unwrap().keys_held(), 0);
    // A proxy in the range does not make the whole internet exempt.
    assert_eq!(
        passing(&app, 5, || get("/").sent_by("10.1.1.1").with("x-forwarded-for", "192.0.2.1"))
            .await,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_limit_can_apply_to_some_requests_and_keep_a_share_for_others() {
    let writes = Limit::new("writes", Quota::per_hour(10))
        .when(|request: &http::request::Parts| request.uri.path() == "/write");
    let layer = RateLimitLayer::builder()
        .limit(writes.keep_for(Priority::High, 0.3))
        .priority(priority_header);
    let app = app(&layer.build().unwrap());
    assert_eq!(passing(&app, 20, || get("/write")).await, 7);
    assert_eq!(passing(&app, 20, || get("/write").with("x-priority", "high")).await, 3);
    assert_eq!(passing(&app, 20, || get("/read")).await, 20);
}

#[test]
fn an_abusive_client_cannot_drain_the_shared_limit_even_in_a_race() {
    let layer = RateLimitLayer::builder()
        .limit(Limit::new("total", Quota::per_hour(1_000)))
        .limit(Limit::new("user", Quota::per_hour(100)).by(by_user()))
        .clock(ManualClock::new())
        .build()
        .unwrap();
    let app = app(&layer);
    let flood =
        |name| futures_util::FutureExt::now_or_never(passing(&app, 2_000, || user(name))).unwrap();
    let passed: usize = std::thread::scope(|scope| {
        let threads = ["a", "b", "a", "b"].map(|name| scope.spawn(move || flood(name)));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!(passed, 200);
    assert_eq!(futures_util::FutureExt::now_or_never(remaining(&layer, "total", &())), Some(800));
}

#[tokio::test(start_paused = true)]
async fn only_failures_count_and_parallel_guesses_do_not_slip_through() {
    let app =
        app(&layer_of([Limit::new("login", Quota::per_minute(3)).by(by_user()).count_failures()]));
    let bad = |name| user(name).with("x-status", "401").with("x-delay", "50");
    assert_eq!(passing(&app, 10, || user("a")).await, 10);
    assert_eq!(statuses(&app, repeat_with(|| bad("a")).take(4)).await, [401, 401, 401, 429]);

    let parallel = timed(&app, repeat_with(|| bad("b")).take(20)).await;
    assert_eq!(parallel.iter().filter(|(status, _)| *status == 401).count(), 3);

    (0..3).for_each(|_| drop(started(send(&app, user("c").with("x-delay", "50")))));
    assert_eq!(status(&app, user("c")).await, 429);
}

#[tokio::test(start_paused = true)]
async fn an_inner_layers_refusal_is_refunded_and_a_handlers_is_not() {
    let outer = layer_of([Limit::new("outer", Quota::per_hour(10))]);
    let app = handlers().layer(ConcurrencyLimitLayer::new(1)).layer(outer.clone());
    timed(&app, repeat_with(|| get("/").with("x-delay", "10")).take(5)).await;
    assert_eq!(remaining(&outer, "outer", &()).await, 9);

    let closed = async || Budget::new(Quota::per_hour(0)).reserve("a", 1).await.map(drop);
    let app = Router::new().fallback(closed).layer(outer.clone());
    assert_eq!(status(&app, get("/")).await, 429);
    assert_eq!(remaining(&outer, "outer", &()).await, 8);
}

/// Streams one chunk for each number in the path, and reports that number as it goes.
fn metered() -> (Router, RateLimitLayer) {
    let layer = layer_of([Limit::new("tokens", Quota::per_hour(1_000)).cost(|_| 100).metered()]);
    let stream = async |Extension(meter): Extension<Meter>, uri: http::Uri| {
        let costs: Vec<u64> = uri.path().split('/').filter_map(|cost| cost.parse().ok()).collect();
        Body::from_stream(futures_util::stream::iter(costs).map(move |cost| {
            meter.report("tokens", cost);
            Ok::<_, BoxError>("chunk")
        }))
    };
    let outer = layer_of([Limit::new("bytes", Quota::per_hour(1_000)).metered()]);
    (Router::new().fallback(stream).layer(outer).layer(layer.clone()), layer)
}

#[tokio::test(start_paused = true)]
async fn a_meter_settles_the_real_cost() {
    for (path, left) in [("/10/20", 970), ("/90/90", 820), ("/0", 1_000), ("/", 900)] {
        let (app, layer) = metered();
        text(send(&app, get(path)).await).await;
        assert_eq!(remaining(&layer, "tokens", &()).await, left, "{path}");
    }
    let (app, _) = metered();
    text(send(&app, get("/1900")).await).await;
    assert_eq!(header(&send(&app, get("/")).await, "retry-after"), "3600");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_hangs_up_pays_the_greater_of_estimate_and_report() {
    for (path, left) in [("/10/20", 900), ("/300/20", 700)] {
        let (app, layer) = metered();
        send(&app, get(path)).await.into_body().frame().await;
        assert_eq!(remaining(&layer, "tokens", &()).await, left, "{path}");
    }
}

#[tokio::test]
async fn a_stream_with_a_content_length_is_settled_though_hyper_stops_early() {
    let (_, layer) = metered();
    let stream = Router::new().fallback(async |Extension(meter): Extension<Meter>| {
        meter.report("tokens", 30);
        let chunks = futures_util::stream::iter([Ok::<_, BoxError>("0123456789")]);
        (
            [("content-length", "10")],
            Body::from_stream(chunks.chain(futures_util::stream::pending())),
        )
    });
    let address = crate::sockets::serve(stream.layer(layer.clone())).await;
    text(crate::sockets::fetch(address, "/").await).await;
    assert_eq!(remaining(&layer, "tokens", &()).await, 970);
}

#[tokio::test(start_paused = true)]
async fn a_shadow_limit_reports_and_does_nothing_else() {
    let (logs, seen) = (Logs::capture(), Arc::new(Mutex::new(Vec::new())));
    let observed = seen.clone();
    let layer = RateLimitLayer::builder()
        .limit(Limit::new("trial", Quota::per_second(1).paced(secs(1))).shadow())
        .limit(Limit::new("keyless", Quota::per_second(1)).by(Key::peer_ip()).shadow())
        .limit(Limit::new("real", Quota::per_hour(100)))
        .on_refusal(move |rejection, _| {
            observed.lock().unwrap().push((rejection.limit().to_owned(), rejection.is_shadow()))
        })
        .build()
        .unwrap();
    let app = app(&layer);
    assert_eq!(header(&send(&app, get("/")).await, "ratelimit-policy"), r#""real";q=100;w=3600"#);
    assert_eq!(timed(&app, repeat_with(|| get("/")).take(99)).await, [(200, 0); 99]);
    assert_eq!(status(&app, get("/")).await, 429);
    let mut expected = vec![("trial".to_owned(), true); 98];
    expected.push(("real".to_owned(), false));
    assert_eq!(*seen.lock().unwrap(), expected);
    assert!((1..10).contains(&logs.count("would have refused")));
}

#[tokio::test(start_paused = true)]
async fn a_handler_can_read_the_decision() {
    let layer = RateLimitLayer::builder()
        .limit(Limit::new("loose", Quota::per_hour(100)))
        .limit(Limit::new("tight", Quota::per_second(2).max_wait(secs(1))))
        .expose_decision();
    let tell = async |Extension(decision): Extension<Decision>| {
        format!("{} {:?}", decision.remaining(), decision.waited())
    };
    let app = Router::new().fallback(tell).layer(layer.build().unwrap());
    for expected in ["1 0ns", "0 0ns", "0 500ms"] {
        assert_eq!(text(send(&app, get("/")).await).await, expected);
    }
}

#[tokio::test]
async fn a_lone_unlimited_quota_keeps_and_says_nothing() {
    let layer = RateLimitLayer::keyed(by_user(), Quota::unlimited());
    assert!(!send(&app(&layer), user("a")).await.headers().contains_key("ratelimit"));
    assert_eq!(layer.snapshot().limits[0].keys_held, 0);
}

#[tokio::test(start_paused = true)]
async fn a_limit_can_be_for_some_paths_and_methods_however_they_are_spelled() {
    let limit =
        Limit::new("a", Quota::per_hour(1)).paths(["/users/{id}"]).methods([http::Method::GET]);
    let app = app(&layer_of([limit]));
    let post = http::Request::post("/users/1").body(Default::default()).unwrap();
    let requests =
        ["/users/1", "/users", "/users/2", "//x/../%55sers/3/"].map(get).into_iter().chain([post]);
    assert_eq!(statuses(&app, requests).await, [200, 200, 429, 429, 200]);
}
