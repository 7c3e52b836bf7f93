//! Requests that wait for their turn.

use std::iter::repeat_with;

use futures_util::future::join_all;
use tokio::time::{Instant, advance, sleep};
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_weir::*;

use crate::conformance::ALGORITHMS;
use crate::support::*;

async fn at_once(quota: Quota, count: usize) -> Vec<(u16, u128)> {
    timed(&app(&RateLimitLayer::new(quota)), repeat_with(|| get("/")).take(count)).await
}

fn served<const N: usize>(times: [u128; N]) -> Vec<(u16, u128)> {
    times.map(|time| (200, time)).into()
}

fn then_refused(mut answers: Vec<(u16, u128)>) -> Vec<(u16, u128)> {
    answers.push((429, 0));
    answers
}

#[tokio::test(start_paused = true)]
async fn a_queue_is_bounded_by_length_or_time_and_a_burst_is_no_queue() {
    let one = Quota::per_second(1);
    let in_turn = then_refused(served([0, 1_000, 2_000, 3_000, 4_000, 5_000]));
    assert_eq!(at_once(one.paced(secs(60)).queue(5), 7).await, in_turn);
    assert_eq!(at_once(one.paced(secs(5)), 7).await, in_turn);
    assert_eq!(at_once(one.burst(6), 7).await, then_refused(served([0; 6])));
    // As nginx with rate=30r/m, burst=2 and delay=1.
    let nginx = Quota::per_minute(30).burst(2).paced(secs(2));
    assert_eq!(at_once(nginx, 4).await, then_refused(served([0, 0, 2_000])));
}

#[tokio::test(start_paused = true)]
async fn every_algorithm_can_make_requests_wait() {
    for algorithm in ALGORITHMS {
        let limit = Limit::new("a", Quota::per_second(2).algorithm(algorithm).max_wait(secs(2)));
        let clock = Clock::starting_at(date("2027-01-01T00:00:00Z"));
        let app = app(&RateLimitLayer::builder().limit(limit).clock(clock).build().unwrap());
        let expected = match algorithm {
            Algorithm::TokenBucket => served([0, 0, 500, 1_000, 1_500, 2_000]),
            _ => served([0, 0, 1_000, 1_000, 2_000, 2_000]),
        };
        assert_eq!(timed(&app, repeat_with(|| get("/")).take(7)).await, then_refused(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn the_timer_grain_does_not_slow_the_pace() {
    for (rate, count) in [(3, 31), (700, 701), (20_000, 2_001)] {
        let (limiter, start) =
            (RateLimiter::new(Quota::per_second(rate).paced(secs(60))), Instant::now());
        let wait = |_| {
            let limiter = limiter.clone();
            tokio::spawn(async move { limiter.wait(&()).await.map(|_| start.elapsed()).unwrap() })
        };
        for (index, time) in (0..).zip(join_all((0..count).map(wait)).await) {
            let due = secs(index) / rate as u32;
            assert!((due..=due + ms(2)).contains(&time.unwrap()), "{index} at {rate} a second");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_costly_request_takes_that_many_intervals() {
    let app = app(&layer_of([
        Limit::new("a", Quota::per_second(10).paced(secs(5))).cost(number("x-cost"))
    ]));
    let requests = ["5", "1", "3", "1"].map(|cost| get("/").with("x-cost", cost));
    assert_eq!(timed(&app, requests).await, served([0, 500, 600, 900]));
}

/// The figures are those of golang/time's own tests.
#[tokio::test(start_paused = true)]
async fn reservations_run_and_cancel_as_in_go() {
    let limiter = RateLimiter::new(Quota::per_second(10).burst(2));
    let waited = async |key: u8| limiter.wait_n(&key, 2).await.unwrap().waited().as_millis();
    assert_eq!([waited(0).await, waited(0).await], [0, 200]);
    sleep(ms(100)).await;
    assert_eq!(waited(0).await, 100);
    assert_eq!(limiter.wait_n(&0, 3).await.unwrap_err().reason(), Reason::TooLarge);

    waited(1).await;
    let cancelled = started(waited(1));
    sleep(ms(100)).await;
    drop(cancelled);
    assert_eq!(waited(1).await, 100);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_waiter_gives_its_place_back() {
    for dropped in [&[0, 1, 2, 3, 4, 5][..], &[5, 4, 3, 2, 1, 0], &[0], &[3], &[5]] {
        let layer = RateLimitLayer::new(Quota::per_second(1).paced(secs(10)));
        let (mut service, start) = (layer.layer(handlers()), Instant::now());
        service.call(get("/")).await.unwrap();
        let mut waiters: Vec<_> = (0..6).map(|_| Some(started(service.call(get("/"))))).collect();
        dropped.iter().for_each(|index| waiters[*index] = None);
        assert_eq!(layer.handle("default").unwrap().waiting(), 6 - dropped.len());

        waiters.push(Some(started(service.call(get("/")))));
        let serve =
            |waiter| tokio::spawn(async move { (waiter.await, start.elapsed().as_secs()).1 });
        let times = join_all(waiters.into_iter().flatten().map(serve)).await;
        let times: Vec<_> = times.into_iter().map(Result::unwrap).collect();
        assert_eq!(times, (1..=7 - dropped.len() as u64).collect::<Vec<_>>(), "{dropped:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_never_polled_blocks_no_one_and_is_refunded() {
    let layer = RateLimitLayer::new(Quota::per_second(1).paced(secs(10)));
    let mut service = layer.layer(handlers());
    service.call(get("/")).await.unwrap();
    let neglected = service.call(get("/"));
    assert_eq!(timed(&service, [get("/")]).await, served([2_995]));
    drop(neglected);
    assert_eq!(layer.handle("default").unwrap().waiting(), 0);

    let layer = RateLimitLayer::new(
        Quota::new(2, secs(10)).algorithm(Algorithm::SlidingLog).max_wait(secs(30)),
    );
    let mut service = layer.layer(handlers());
    assert_eq!(passing(&service, 2, || get("/")).await, 2);
    let neglected = service.call(get("/"));
    assert_eq!(status(&service, get("/")).await, 200);
    // The waiter behind it has paid for it, so as not to pass it.
    assert_eq!(remaining(&layer, "default", &()).await, 0);
    drop(neglected);
    assert_eq!(remaining(&layer, "default", &()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_stall_does_not_release_the_backlog_at_once() {
    let (limiter, start) =
        (RateLimiter::new(Quota::per_second(10).paced(ms(1_200))), Instant::now());
    let _ = limiter.check(&());
    let wait = async || {
        (limiter.wait(&()).await.map(drop).map_err(|e| e.reason()), start.elapsed().as_millis())
    };
    let waiters: Vec<_> = repeat_with(|| started(wait())).take(5).collect();
    advance(ms(1_000)).await;
    let expected = [
        (Ok(()), 1_000),
        (Ok(()), 1_095),
        (Ok(()), 1_195),
        (Ok(()), 1_295),
        (Err(Reason::TimedOut), 1_300),
    ];
    assert_eq!(join_all(waiters).await, expected);
}

#[tokio::test(start_paused = true)]
async fn keys_wait_apart_within_a_total() {
    let limit = Limit::new("a", Quota::per_second(1).paced(secs(60))).by(by_user()).max_waiting(3);
    let answers =
        timed(&app(&layer_of([limit])), ["a", "a", "a", "b", "b", "c", "c"].map(user)).await;
    assert_eq!(answers, then_refused(served([0, 1_000, 2_000, 0, 1_000, 0])));
}

#[tokio::test(start_paused = true)]
async fn a_refused_waiter_that_comes_back_as_told_is_taken() {
    let app = app(&RateLimitLayer::new(Quota::per_minute(6).paced(secs(3))));
    send(&app, get("/")).await;
    assert_eq!(header(&send(&app, get("/")).await, "retry-after"), "7");
    sleep(secs(7)).await;
    assert_eq!(timed(&app, [get("/")]).await, served([3_000]));
}

#[tokio::test(start_paused = true)]
async fn a_grpc_timeout_before_the_turn_is_refused_at_once() {
    let app = app(&RateLimitLayer::new(Quota::per_second(1).paced(secs(60))));
    let requests = ["1n", "1001m", "99999999H", "é", "3S"]
        .map(|timeout| get("/").with("grpc-timeout", timeout));
    assert_eq!(timed(&app, requests).await, then_refused(served([0, 1_000, 2_000, 3_000])));
}

#[tokio::test(start_paused = true)]
async fn waiters_and_refusals_do_not_hold_the_inner_services_readiness() {
    let service = ServiceBuilder::new()
        .layer(RateLimitLayer::keyed(by_user(), Quota::per_second(1).paced(secs(2))))
        .concurrency_limit(1)
        .service(handlers().into_service::<axum::body::Body>());
    let (mut callers, mut futures) = (vec![service.clone(); 4], Vec::new());
    for caller in &mut callers {
        futures.push(tokio::spawn(caller.ready().await.unwrap().call(user("a"))));
    }
    assert_eq!(timed(&service, [user("b")]).await, served([0]));
    let answers = join_all(futures).await.into_iter().map(|done| done.unwrap().unwrap().status());
    assert_eq!(answers.collect::<Vec<_>>(), [200, 200, 200, 429]);
}

#[tokio::test(start_paused = true)]
async fn a_shared_limit_is_charged_when_the_turn_comes() {
    let paced = || Limit::new("user", Quota::per_second(1).paced(secs(60))).by(by_user());
    let layer = layer_of([Limit::new("total", Quota::per_hour(3)), paced()]);
    let answers = timed(&app(&layer), ["a", "a", "a", "a", "b"].map(user)).await;
    assert_eq!(answers, [(200, 0), (200, 1_000), (429, 2_000), (429, 2_000), (200, 0)]);
    assert_eq!(remaining(&layer, "user", "a").await, 1);

    // It is full on arrival, and has room again at each turn.
    let layer = layer_of([Limit::new("total", Quota::per_second(1)), paced()]);
    assert_eq!(timed(&app(&layer), ["a", "a", "a"].map(user)).await, served([0, 1_000, 2_000]));
}

#[tokio::test(start_paused = true)]
async fn one_key_cannot_fill_a_shared_line() {
    for own in [Quota::per_minute(2), Quota::per_second(1).paced(secs(1))] {
        let total = Limit::new("total", Quota::per_second(10).paced(ms(300)));
        let app = app(&layer_of([total, Limit::new("user", own).by(by_user())]));
        let answers =
            timed(&app, repeat_with(|| user("flood")).take(20).chain([user("quiet")])).await;
        assert!(matches!(answers[20], (200, 100 | 200)), "{answers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_raised_quota_speeds_up_those_who_wait() {
    let limiter = RateLimiter::new(Quota::per_minute(1).paced(secs(600)));
    let _ = limiter.check(&());
    let waiter = limiter.clone();
    let waiter = tokio::spawn(async move { waiter.wait(&()).await.unwrap().waited() });
    sleep(secs(30)).await;
    assert!(!limiter.check(&()).is_allowed());
    limiter.handle().set_quota(Quota::per_second(1).paced(secs(600))).unwrap();
    assert_eq!(waiter.await.unwrap(), ms(30_500));
}

#[test]
fn waiting_on_a_manual_clock_needs_no_runtime() {
    let (limiter, clock) = manual(Quota::per_second(1));
    let _ = limiter.check(&());
    let mut waiter = started(limiter.wait(&()));
    clock.advance(secs(1));
    assert!(poll_once(waiter.as_mut()).is_ready());
}

#[tokio::test(start_paused = true)]
async fn a_blocking_layer_is_pending_until_there_is_room_and_then_holds_it() {
    let layer = RateLimitLayer::new(Quota::per_second(2)).blocking().unwrap();
    let service = layer.layer(tower::service_fn(crate::sockets::hello));
    assert_eq!(timed(&service, repeat_with(|| get("/")).take(4)).await, served([0, 0, 500, 1_000]));

    sleep(ms(500)).await;
    let holder = service.clone().ready_oneshot().await.unwrap();
    let shedding = tower::load_shed::LoadShed::new(service.clone());
    assert!(shedding.clone().oneshot(get("/")).await.is_err());
    drop(holder);
    assert!(shedding.oneshot(get("/")).await.is_ok());
}
