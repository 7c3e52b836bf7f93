//! Permits: who gets one, and that each comes back.

use std::convert::Infallible;
use std::iter::repeat_with;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use tokio::time::sleep;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_weir::*;

use crate::support::*;

fn slow(name: &str) -> Request<Body> {
    user(name).with("x-delay", "100")
}

async fn statuses_at_once(
    layer: &ConcurrencyLimitLayer,
    requests: impl IntoIterator<Item = Request<Body>>,
) -> Vec<u16> {
    let answers = timed(&handlers().layer(layer.clone()), requests).await;
    assert_eq!((layer.limiter().in_flight(), layer.limiter().keys_held()), (0, 0));
    answers.into_iter().map(|(status, _)| status).collect()
}

#[tokio::test(start_paused = true)]
async fn the_total_and_each_key_are_limited_together() {
    let layer = ConcurrencyLimitLayer::builder(3).per_key(by_user(), 2).name("db").build().unwrap();
    assert_eq!(
        statuses_at_once(&layer, ["a", "a", "a", "b", "c"].map(slow)).await,
        [200, 200, 429, 200, 429]
    );

    let limiter = layer.limiter();
    let held = [
        limiter.try_acquire("a").unwrap(),
        limiter.try_acquire("a").unwrap(),
        limiter.try_acquire("b").unwrap(),
    ];
    let app = handlers().layer(layer);
    assert_eq!(rejection(&send(&app, user("a")).await).limit(), "db-per-key");
    assert_eq!(rejection(&send(&app, user("b")).await).limit(), "db");
    let grpc = send(&app, user("b").with("content-type", "application/grpc")).await;
    assert_eq!(header(&grpc, "grpc-status"), "8");
    drop(held);
}

#[tokio::test(start_paused = true)]
async fn plans_weights_exemptions_and_changes_work_as_for_rates() {
    let plans = Plans::by(by_user()).plan("pro", 3).otherwise(1);
    let layer = ConcurrencyLimitLayer::builder(None)
        .per_key(by_user().or_skip(), plans)
        .weight(number("x-weight"))
        .exempt(|request| request.headers.contains_key("x-exempt"))
        .build()
        .unwrap();
    let heavy = |weight| slow("pro").with("x-weight", weight);
    let requests = [
        heavy("4"),
        heavy("2"),
        heavy("2"),
        slow("pro"),
        slow("a"),
        slow("a"),
        slow("a").with("x-exempt", "1"),
        get("/"),
    ];
    assert_eq!(statuses_at_once(&layer, requests).await, [429, 200, 429, 200, 200, 429, 200, 200]);

    layer.limiter().set_plan_limit("pro", 1).unwrap();
    layer.limiter().set_key_limit(2).unwrap();
    assert_eq!(
        statuses_at_once(&layer, ["pro", "pro", "a", "a"].map(slow)).await,
        [200, 429, 200, 200]
    );
    layer.limiter().set_limit(1);
    assert_eq!(statuses_at_once(&layer, ["a", "b"].map(slow)).await, [200, 429]);
}

#[tokio::test(start_paused = true)]
async fn a_shadow_limit_reports_what_it_would_refuse() {
    let reported = Arc::new(AtomicUsize::new(0));
    let count = reported.clone();
    let layer = ConcurrencyLimitLayer::builder(4)
        .per_key(by_user(), 1)
        .shadow_per_key()
        .on_refusal(move |rejection, _| _ = count.fetch_add(rejection.is_shadow().into(), SeqCst))
        .build()
        .unwrap();
    assert_eq!(
        statuses_at_once(&layer, ["a", "a", "a", "b", "c"].map(slow)).await,
        [200, 200, 200, 200, 429]
    );
    assert_eq!(reported.load(SeqCst), 2);
}

#[tokio::test(start_paused = true)]
async fn retry_after_follows_how_fast_permits_come_back() {
    let app = handlers().layer(ConcurrencyLimitLayer::new(2));
    let download = || get("/").with("x-delay", "20000");
    for expected in ["1", "10"] {
        let running = [started(send(&app, download())), started(send(&app, download()))];
        assert_eq!(header(&send(&app, get("/")).await, "retry-after"), expected);
        join_all(running).await;
    }
}

#[tokio::test(start_paused = true)]
async fn ready_clones_hold_nothing_and_dropped_futures_leak_nothing() {
    for queue in [0, 50] {
        let layer =
            ConcurrencyLimitLayer::builder(4).queue(queue, secs(queue as u64)).build().unwrap();
        let calls = Arc::new(AtomicUsize::new(0));
        let service = layer.layer(service_fn(|_: Request<Body>| {
            calls.fetch_add(1, SeqCst);
            std::future::pending::<Result<Response<Body>, Infallible>>()
        }));
        let mut clones = join_all(repeat_with(|| service.clone().ready_oneshot()).take(100)).await;
        assert_eq!(layer.limiter().in_flight(), 0);
        let mut futures: Vec<_> = clones
            .iter_mut()
            .map(|clone| Box::pin(clone.as_mut().unwrap().call(get("/"))))
            .collect();
        futures.iter_mut().step_by(2).for_each(|future| _ = poll_once(future.as_mut()));
        assert_eq!((calls.load(SeqCst), layer.limiter().waiting()), (4, queue));
        drop(futures);
        assert_eq!((layer.limiter().in_flight(), layer.limiter().waiting()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_call_or_in_the_future_returns_the_permit() {
    let layer = ConcurrencyLimitLayer::builder(1).queue(5, secs(5)).build().unwrap();
    let service = layer.layer(service_fn(|request: Request<Body>| {
        assert_ne!(request.uri(), "/call", "expected panic");
        async move {
            sleep(ms(10)).await;
            assert_ne!(request.uri(), "/future", "expected panic");
            Ok::<_, Infallible>(Response::new(Body::empty()))
        }
    }));
    let run = |path| tokio::spawn(service.clone().oneshot(get(path)));
    let results = join_all(["/call", "/future", "/call", "/future", "/"].map(run)).await;
    assert_eq!(
        results.iter().map(Result::is_ok).collect::<Vec<_>>(),
        [false, false, false, false, true]
    );
    assert_eq!(layer.limiter().in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_blocking_layer_stands_in_for_towers() {
    let layer =
        || ConcurrencyLimitLayer::builder_for::<u64>(2).build().unwrap().blocking().unwrap();
    let work = service_fn(async |millis| {
        sleep(ms(millis)).await;
        Ok::<_, Infallible>(tokio::time::Instant::now())
    });

    let shedding = ServiceBuilder::new().load_shed().layer(layer()).service(work);
    let results = join_all([10; 3].map(|millis| shedding.clone().oneshot(millis))).await;
    assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false]);

    let (buffered, start) =
        (ServiceBuilder::new().buffer(8).layer(layer()).service(work), tokio::time::Instant::now());
    let ends = join_all([10; 5].map(|millis| buffered.clone().oneshot(millis))).await;
    let ends: Vec<_> = ends.into_iter().map(|end| (end.unwrap() - start).as_millis()).collect();
    assert_eq!(ends, [10, 10, 20, 20, 30]);

    let service = layer().layer(work);
    let held = [service.clone().ready_oneshot().await, service.clone().ready_oneshot().await];
    let third = started(service.clone().ready_oneshot());
    drop(held);
    third.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_total_in_shadow_mode_only_reports() {
    let layer = ConcurrencyLimitLayer::builder(1).shadow_total().build().unwrap();
    assert_eq!(timed(&handlers().layer(layer.clone()), ["a"; 3].map(slow)).await, [(200, 100); 3]);
    assert_eq!(layer.snapshot().limits[0].shadow_refused, 2);
}
