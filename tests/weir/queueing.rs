//! The concurrency queue: its order, its bounds, and its fairness.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use axum::body::Body;
use futures_util::future::join_all;
use http::Request;
use tokio::time::{Instant, sleep};
use tower_weir::*;

use crate::support::*;

/// `"a"` is user a; `"a!"` has high priority and `"a?"` low. Each takes 100 ms.
fn request(spec: &str) -> Request<Body> {
    let priority = if spec.ends_with('!') {
        "high"
    } else if spec.ends_with('?') {
        "low"
    } else {
        ""
    };
    user(&spec[..1]).with("x-delay", "100").with("x-priority", priority)
}

fn queue(total: u32, per_key: u32, length: usize) -> ConcurrencyLimitLayerBuilder {
    ConcurrencyLimitLayer::builder(total)
        .per_key(by_user(), per_key)
        .queue(length, secs(1))
        .priority(priority_header)
}

/// When each request ends, in tenths of a second; 0 if it was refused.
async fn ends(builder: ConcurrencyLimitLayerBuilder, specs: &str) -> Vec<u128> {
    let answers =
        timed(&handlers().layer(builder.build().unwrap()), specs.split(' ').map(request)).await;
    answers.into_iter().map(|(status, time)| if status == 200 { time / 100 } else { 0 }).collect()
}

#[tokio::test(start_paused = true)]
async fn order_is_priority_then_keys_in_turn_then_arrival() {
    assert_eq!(ends(queue(1, 9, 9), "x a a a b b c? d!").await, [1, 3, 5, 7, 4, 6, 8, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_whose_key_is_at_its_limit_blocks_no_one() {
    assert_eq!(ends(queue(2, 1, 9), "a a! a! b c").await, [1, 2, 3, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_drops_the_least_important_and_a_flood_only_itself() {
    assert_eq!(ends(queue(1, 9, 2), "x a? b c! d?").await, [1, 0, 3, 2, 0]);
    assert_eq!(ends(queue(1, 9, 3), "x a a a b a a c d").await, [1, 2, 0, 0, 3, 0, 0, 4, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_refused_when_its_time_is_up() {
    let app =
        handlers().layer(ConcurrencyLimitLayer::builder(1).queue(9, ms(150)).build().unwrap());
    assert_eq!(timed(&app, ["a"; 3].map(request)).await, [(200, 100), (200, 200), (429, 150)]);
}

#[tokio::test(start_paused = true)]
async fn a_heavy_waiter_is_not_starved_by_light_ones() {
    let limiter = ConcurrencyLimiter::builder(2).queue(9, secs(9)).build().unwrap();
    let light = limiter.try_acquire(&()).unwrap();
    let heavy = started(limiter.acquire_with(&(), 2, Priority::Normal));
    assert!(limiter.try_acquire(&()).is_err());
    drop(light);
    assert_eq!(limiter.in_flight(), 2);
    drop(heavy.await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_standing_backlog_serves_the_newest_and_sheds_the_stale() {
    let layer = ConcurrencyLimitLayer::builder(1).queue(99, secs(9)).shed_backlog(ms(250), ms(60));
    let (app, start) = (handlers().layer(layer.build().unwrap()), Instant::now());
    let arriving = [0, 0, 0, 0, 245, 270, 290].map(async |at| {
        sleep(ms(at)).await;
        (status(&app, request("a")).await, start.elapsed().as_millis())
    });
    let expected =
        [(200, 100), (200, 200), (200, 300), (429, 250), (429, 305), (429, 330), (200, 400)];
    assert_eq!(join_all(arriving).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_noisy_neighbour_does_not_crowd_out_the_others() {
    // Capacity is 1,000 a second. Nine tenants offer 50 each, and one offers 5,000.
    let layer = ConcurrencyLimitLayer::builder(10).per_key(by_user(), u32::MAX).queue(100, ms(200));
    let app = handlers().layer(layer.build().unwrap());
    let (mut rng, mut quiet) = (fastrand::Rng::with_seed(4), Vec::new());
    for _ in 0..10_000 {
        for tenant in [0; 5].into_iter().chain((1..10).filter(|_| rng.u8(..20) == 0)) {
            let (app, request) = (app.clone(), user(&tenant.to_string()).with("x-delay", "10"));
            let answer = tokio::spawn(async move { status(&app, request).await });
            quiet.extend((tenant > 0).then_some(answer));
        }
        sleep(ms(1)).await;
    }
    let (offered, answers) = (quiet.len(), join_all(quiet).await);
    let served = answers.into_iter().filter(|status| *status.as_ref().unwrap() == 200).count();
    assert!(offered > 4_000 && served * 100 >= offered * 99, "{served} of {offered}");
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

struct Caller<'a> {
    key: usize,
    weight: u32,
    woken: Arc<Woken>,
    acquire: Pin<Box<dyn Future<Output = Result<Permit, Rejection>> + 'a>>,
}

/// Callers are polled only when woken, so a lost wake-up shows as a stranded waiter.
#[test]
fn a_storm_of_a_million_acquisitions_keeps_every_promise() {
    const KEYS: [u8; 5] = [0, 1, 2, 3, 4];
    let (mut rng, clock) = (fastrand::Rng::with_seed(5), ManualClock::new());
    let limiter = ConcurrencyLimiter::builder(8)
        .per_key(3)
        .queue(12, ms(50))
        .clock(clock.clone())
        .build()
        .unwrap();
    let (mut callers, mut held) = (Vec::<Caller<'_>>::new(), Vec::<(usize, u32, Permit)>::new());
    let (mut started, mut granted) = (0, 0);
    while started < 1_000_000 || !callers.is_empty() {
        let before = limiter.in_flight();
        match rng.u8(..100) {
            ..45 if started < 1_000_000 => {
                let (key, weight) = (rng.usize(..5), rng.u32(1..=2));
                let priority =
                    rng.choice([Priority::Low, Priority::Normal, Priority::High]).unwrap();
                let acquire = Box::pin(limiter.acquire_with(&KEYS[key], weight, priority));
                callers.push(Caller { key, weight, woken: Arc::new(Woken(true.into())), acquire });
                started += 1;
            }
            ..88 if !held.is_empty() => drop(held.swap_remove(rng.usize(..held.len()))),
            88..94 if !callers.is_empty() => drop(callers.swap_remove(rng.usize(..callers.len()))),
            94..98 => clock.advance(ms(rng.u64(..20))),
            98 => limiter.set_limit(rng.u32(1..12)),
            _ => {}
        }
        // Some rounds poll no one, so that waiters are also dropped after being handed a permit.
        if rng.u8(..4) > 0 {
            while let Some(index) =
                callers.iter().position(|caller| caller.woken.0.swap(false, SeqCst))
            {
                let waker = Waker::from(callers[index].woken.clone());
                if let Poll::Ready(answer) =
                    callers[index].acquire.as_mut().poll(&mut Context::from_waker(&waker))
                {
                    let Caller { key, weight, .. } = callers.swap_remove(index);
                    granted += usize::from(answer.is_ok());
                    held.extend(answer.ok().map(|permit| (key, weight, permit)));
                }
            }
            let of_key =
                |key| held.iter().filter(|held| held.0 == key).map(|held| held.1).sum::<u32>();
            assert_eq!(limiter.in_flight(), (0..5).map(of_key).sum::<u32>());
            assert!((0..5).all(|key| of_key(key) <= 3));
            assert!(limiter.waiting() == callers.len() && callers.len() <= 12);
            let all_fit = |caller: &Caller<'_>| {
                of_key(caller.key) + 2 <= 3 && limiter.in_flight() + 2 <= limiter.limit()
            };
            assert!(!callers.iter().any(all_fit), "a waiter is stranded");
        }
        assert!(limiter.in_flight() <= limiter.limit().max(before));
    }
    drop(held);
    assert!(granted > 300_000, "{granted}");
    assert_eq!((limiter.in_flight(), limiter.waiting(), limiter.keys_held()), (0, 0, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_never_exceed_the_limit() {
    let limiter = ConcurrencyLimiter::builder(3).per_key(2).queue(64, secs(60)).build().unwrap();
    let inside = Arc::new(AtomicU32::new(0));
    let work = |task: u32| {
        let (limiter, inside) = (limiter.clone(), inside.clone());
        tokio::spawn(async move {
            for _ in 0..5_000 {
                let _permit = limiter.acquire(&(task % 3)).await.unwrap();
                assert!(inside.fetch_add(1, SeqCst) < 3);
                tokio::task::yield_now().await;
                inside.fetch_sub(1, SeqCst);
            }
        })
    };
    join_all((0..12).map(work)).await.into_iter().for_each(Result::unwrap);
    assert_eq!((limiter.in_flight(), limiter.keys_held()), (0, 0));
}
