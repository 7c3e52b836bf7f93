//! tower-weir beside governor, tower_governor and `tower::limit`, in one run.
//!
//! `cargo bench -p benches --bench peers [decisions] [layers] [memory] [concurrency]`

#[path = "../tests/weir/heap.rs"]
mod heap;
mod support;

use std::hash::Hash;
use std::hint::black_box;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use governor::DefaultKeyedRateLimiter;
use http::{Request, Response, StatusCode};
use support::*;
use tower::{Layer, Service};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_weir::*;

/// A slow refill keeps every key in the table, and a large burst admits every request.
const REFILL: Duration = Duration::from_secs(60);
const BURST: u32 = 100_000_000;

fn quota(burst: u32) -> Quota {
    Quota::new(1, REFILL).burst(burst.into())
}

fn ours(clock: Clock) -> RateLimiter {
    RateLimiter::builder(quota(BURST)).clock(clock).build().unwrap()
}

fn governor<K: Clone + Eq + Hash>() -> DefaultKeyedRateLimiter<K> {
    let quota = governor::Quota::with_period(REFILL).unwrap();
    governor::RateLimiter::keyed(quota.allow_burst(NonZeroU32::new(BURST).unwrap()))
}

fn decisions<K: KeyValue + Clone + Eq + Hash + Sync + Send>(
    work: &str,
    keys: &[K],
    threads: usize,
) {
    let (counter, default, peer) = (ours(Clock::cpu_counter()), ours(Clock::default()), governor());
    let on_counter = |key: &K| assert!(counter.check(key).is_allowed());
    let on_default = |key: &K| assert!(default.check(key).is_allowed());
    let on_peer = |key: &K| assert!(peer.check_key(key).is_ok());
    keys.iter().for_each(|key| _ = (on_counter(key), on_default(key), on_peer(key)));
    let inputs = [(); 2].map(|()| draws(keys, keys.len().max(200_000)));
    let [counter, default, peer] = race(
        if threads > 1 { 101 } else { 21 },
        [
            Box::new(|| on_threads(threads, |thread| each(&inputs[thread], on_counter))),
            Box::new(|| on_threads(threads, |thread| each(&inputs[thread], on_default))),
            Box::new(|| on_threads(threads, |thread| each(&inputs[thread], on_peer))),
        ],
    );
    row(&format!("{work} (c)"), "ns", &counter, &peer, Some(0.5));
    row("... on the default clock", "ns", &default, &peer, None);
}

fn layer(burst: u32, headers: QuotaHeaders, clock: Clock) -> RateLimitLayer {
    let limit = Limit::new("default", quota(burst)).by(Key::peer_ip());
    RateLimitLayer::builder().limit(limit).headers(headers).clock(clock).build().unwrap()
}

macro_rules! governor_layer {
    ($burst:expr $(, $option:ident)?) => {{
        let mut config = GovernorConfigBuilder::default();
        GovernorLayer::new(config.period(REFILL).burst_size($burst)$(.$option())?.finish().unwrap())
    }};
}

fn router() -> Router {
    Router::new().route("/", get(async || "ok"))
}

/// Sends each key once, then draws from them.
fn side<'a, S, B>(service: S, keys: &'a [IpAddr], count: usize, status: StatusCode) -> Side<'a>
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + 'a,
{
    drive(&service, keys, |peer| request_from(*peer), StatusCode::OK);
    Box::new(move || drive(&service, &draws(keys, count), |peer| request_from(*peer), status))
}

/// Races a layer of ours and the peer's, directly and in a router, less the bare service.
macro_rules! layers {
    ($work:expr, $keys:expr, $count:expr, $status:expr, $target:expr, $ours:expr, $peer:expr) => {{
        let (keys, count, status) = (&$keys, $count, $status);
        let [bare, ours, peer, bare_router, our_router, peer_router] = race(
            21,
            [
                side(Bare, keys, count, StatusCode::OK),
                side($ours.layer(Bare), keys, count, status),
                side($peer.layer(Bare), keys, count, status),
                side(router().with_state::<()>(()), keys, count, StatusCode::OK),
                side(router().layer($ours).with_state::<()>(()), keys, count, status),
                side(router().layer($peer).with_state::<()>(()), keys, count, status),
            ],
        );
        row($work, "ns", &ours.less(&bare), &peer.less(&bare), $target);
        row(
            "... in an axum Router",
            "ns",
            &our_router.less(&bare_router),
            &peer_router.less(&bare_router),
            None,
        );
    }};
}

fn rate_layers() {
    let (few, many) = (addresses(10_000), addresses(1_000_000));
    let (ok, refused) = (StatusCode::OK, StatusCode::TOO_MANY_REQUESTS);
    let with_headers = |burst| layer(burst, QuotaHeaders::Ietf, Clock::default());
    let without = |clock| layer(BURST, QuotaHeaders::None, clock);
    heading("tower_governor");
    layers!(
        "Layer admits, quota headers on",
        few,
        50_000,
        ok,
        Some(0.5),
        with_headers(BURST),
        governor_layer!(BURST, use_headers)
    );
    layers!(
        "Layer admits, no headers, 10,000 keys (c)",
        few,
        50_000,
        ok,
        Some(1.0),
        without(Clock::cpu_counter()),
        governor_layer!(BURST)
    );
    layers!(
        "The same on the default clock",
        few,
        50_000,
        ok,
        None,
        without(Clock::default()),
        governor_layer!(BURST)
    );
    layers!(
        "Layer admits, no headers, 1 million keys",
        many,
        200_000,
        ok,
        Some(0.7),
        without(Clock::default()),
        governor_layer!(BURST)
    );
    layers!(
        "Layer refuses",
        few,
        5_000,
        refused,
        Some(0.1),
        with_headers(1),
        governor_layer!(1, use_headers)
    );

    heading("Our admission");
    let [bare, refusal, admission] = race(
        21,
        [
            side(Bare, &few, 50_000, ok),
            side(with_headers(1).layer(Bare), &few, 50_000, refused),
            side(with_headers(BURST).layer(Bare), &few, 50_000, ok),
        ],
    );
    row("Layer refuses", "ns", &refusal.less(&bare), &admission.less(&bare), Some(1.5));
}

fn bytes_a_key<K: KeyValue + Clone + Eq + Hash>(work: &str, keys: &[K]) {
    fn measure<K, L>(keys: &[K], limiter: impl Fn() -> L, check: impl Fn(&L, &K)) -> Rounds {
        let (before, limiter) = (heap::bytes(), limiter());
        keys.iter().for_each(|key| check(&limiter, key));
        Rounds(vec![(heap::bytes() - before) as f64 / keys.len() as f64])
    }
    let ours = measure(keys, || ours(Clock::default()), |limiter, key| _ = limiter.check(key));
    let peer = measure(keys, governor, |limiter, key| _ = limiter.check_key(key));
    let target = (32.0 / peer.median() * 100.0).floor() / 100.0;
    row(work, "B", &ours, &peer, Some(target));
}

fn memory() {
    heading("governor");
    bytes_a_key("Bytes a key, 1 million addresses", &addresses(1_000_000));
    bytes_a_key("Bytes a key, 1 million 40-byte texts", &texts(1_000_000, 40));

    fn longest<L>(limiter: L, check: impl Fn(&L, &IpAddr)) -> f64 {
        let calls = addresses(2_000_000).into_iter().map(|key| time(|| check(&limiter, &key)));
        calls.max().unwrap().as_secs_f64() * 1e6
    }
    let [ours, peer] = race(
        7,
        [
            Box::new(|| {
                longest(ours(Clock::default()), |limiter, key| _ = black_box(limiter.check(key)))
            }),
            Box::new(|| longest(governor(), |limiter, key| _ = black_box(limiter.check_key(key)))),
        ],
    );
    row("Longest call while growing to 2 million keys", "us", &ours, &peer, Some(0.1));

    let service = layer(BURST, QuotaHeaders::None, Clock::default()).layer(Bare);
    let peer = addresses(1)[0];
    let [_, allocations] = [(); 2].map(|()| {
        let (request, before) = (request_from(peer), heap::allocations());
        let _ = ready(service.clone().call(request));
        heap::allocations() - before
    });
    println!("\nAllocations to admit with no headers: {allocations}");
}

fn concurrency() {
    heading("tower ConcurrencyLimit");
    let ours = ConcurrencyLimitLayer::new(64).layer(Bare);
    let peer = tower::limit::ConcurrencyLimitLayer::new(64).layer(Bare);
    let (inputs, ok) = (vec![(); 100_000], StatusCode::OK);
    let request = |_: &()| Request::new(Body::empty());
    for (threads, target) in [(1, 1.0), (2, 0.5)] {
        let [bare, ours, peer] = race(
            101,
            [
                Box::new(|| on_threads(threads, |_| drive(&Bare, &inputs, request, ok))),
                Box::new(|| on_threads(threads, |_| drive(&ours, &inputs, request, ok))),
                Box::new(|| on_threads(threads, |_| drive(&peer, &inputs, request, ok))),
            ],
        );
        let work = format!("Concurrency layer, {threads} thread(s)");
        row(&work, "ns", &ours.less(&bare), &peer.less(&bare), Some(target));
    }
}

fn main() {
    if wanted("decisions") {
        heading("governor");
        decisions("Keyed decision, 10,000 addresses", &addresses(10_000), 1);
        decisions("The same, 2 threads", &addresses(10_000), 2);
        decisions("The same, 1 million addresses", &addresses(1_000_000), 1);
        decisions("The same, 10,000 40-byte texts", &texts(10_000, 40), 1);
    }
    if wanted("layers") {
        rate_layers();
    }
    if wanted("memory") {
        memory();
    }
    if wanted("concurrency") {
        concurrency();
    }
}
