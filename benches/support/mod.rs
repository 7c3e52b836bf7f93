//! Times several sides in interleaved rounds, and prints a table row for each comparison.
#![allow(dead_code, reason = "each benchmark uses a part")]
#![allow(clippy::disallowed_methods, reason = "benchmarks measure real time")]

use std::convert::Infallible;
use std::future::Future;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Barrier;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::ConnectInfo;
use http::{Request, Response, StatusCode};
use tower::Service;

/// Runs one round and returns its figure, mostly nanoseconds for one operation.
pub(crate) type Side<'a> = Box<dyn FnMut() -> f64 + 'a>;

/// One side's figure in each round.
#[derive(Clone)]
pub(crate) struct Rounds(pub(crate) Vec<f64>);

impl Rounds {
    pub(crate) fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    pub(crate) fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    fn zip(&self, other: &Self, combine: fn(f64, f64) -> f64) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| combine(*a, *b)).collect())
    }

    pub(crate) fn less(&self, bare: &Self) -> Self {
        self.zip(bare, |ours, bare| ours - bare)
    }
}

/// Warms each side up, then runs them in turn.
pub(crate) fn race<const N: usize>(rounds: usize, mut sides: [Side<'_>; N]) -> [Rounds; N] {
    let mut results = std::array::from_fn(|_| Rounds(Vec::new()));
    sides.iter_mut().for_each(|side| _ = side());
    for round in 0..rounds {
        for index in (0..N).map(|turn| (turn + round) % N) {
            results[index].0.push(sides[index]());
        }
    }
    results
}

/// Whether the command line names this group, or names none.
pub(crate) fn wanted(group: &str) -> bool {
    let names: Vec<_> = std::env::args().skip(1).filter(|name| !name.starts_with('-')).collect();
    names.is_empty() || names.iter().any(|name| name == group)
}

pub(crate) fn heading(peer: &str) {
    println!("\n| Work | Ours | {peer} | Ratio (quartiles) | Target |\n|---|---|---|---|---|");
}

/// Prints the ratio of the medians, and the spread of the rounds' own ratios.
pub(crate) fn row(work: &str, unit: &str, ours: &Rounds, peer: &Rounds, at_most: Option<f64>) {
    let (ratio, ratios) = (ours.median() / peer.median(), ours.zip(peer, |ours, peer| ours / peer));
    let target = at_most.map_or(String::new(), |target| {
        format!("{target} {}", if ratio <= target { "met" } else { "MISSED" })
    });
    println!(
        "| {work} | {:.1} {unit} | {:.1} {unit} | {ratio:.2} ({:.2}-{:.2}) | {target} |",
        ours.median(),
        peer.median(),
        ratios.quantile(0.25),
        ratios.quantile(0.75),
    );
}

pub(crate) fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Nanoseconds for each of `inputs`.
pub(crate) fn each<T>(inputs: &[T], mut work: impl FnMut(&T)) -> f64 {
    time(|| inputs.iter().for_each(&mut work)).as_nanos() as f64 / inputs.len() as f64
}

/// The mean figure of `threads` threads that run `work` at once.
pub(crate) fn on_threads(threads: usize, work: impl Fn(usize) -> f64 + Sync) -> f64 {
    if threads == 1 {
        return work(0);
    }
    let (start, work) = (&Barrier::new(threads), &work);
    std::thread::scope(|scope| {
        let run = |thread| {
            scope.spawn(move || {
                start.wait();
                work(thread)
            })
        };
        let running: Vec<_> = (0..threads).map(run).collect();
        running.into_iter().map(|thread| thread.join().unwrap()).sum::<f64>() / threads as f64
    })
}

/// Distinct addresses, from a fresh seed.
pub(crate) fn addresses(count: u32) -> Vec<IpAddr> {
    let (start, odd_step) = (fastrand::u32(..), fastrand::u32(..) | 1);
    let address = |index: u32| Ipv4Addr::from(start.wrapping_add(index.wrapping_mul(odd_step)));
    (0..count).map(|index| address(index).into()).collect()
}

pub(crate) fn texts(count: u32, bytes: usize) -> Vec<String> {
    (0..count).map(|_| (0..bytes).map(|_| fastrand::alphanumeric()).collect()).collect()
}

/// `count` draws from `keys`.
pub(crate) fn draws<T: Clone>(keys: &[T], count: usize) -> Vec<T> {
    (0..count).map(|_| keys[fastrand::usize(..keys.len())].clone()).collect()
}

pub(crate) fn request_from(peer: IpAddr) -> Request<Body> {
    let mut request = Request::new(Body::empty());
    request.extensions_mut().insert(ConnectInfo(SocketAddr::new(peer, 40_000)));
    request
}

/// A service that answers at once.
#[derive(Clone)]
pub(crate) struct Bare;

impl Service<Request<Body>> for Bare {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = std::future::Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    #[inline(never)]
    fn call(&mut self, request: Request<Body>) -> Self::Future {
        drop(black_box(request));
        std::future::ready(Ok(Response::new(Body::empty())))
    }
}

pub(crate) fn ready<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the future was not ready"),
    }
}

/// Nanoseconds for a request, driven as hosts do: clone, `poll_ready`, `call`, poll, drop.
/// Requests are made outside the timing, a few at a time so that they stay in the cache.
pub(crate) fn drive<S, B, T>(
    service: &S,
    inputs: &[T],
    request: impl Fn(&T) -> Request<Body>,
    status: StatusCode,
) -> f64
where
    S: Service<Request<Body>, Response = Response<B>> + Clone,
{
    let (mut spent, mut batch) = (Duration::ZERO, Vec::new());
    let cx = &mut Context::from_waker(Waker::noop());
    for chunk in inputs.chunks(64) {
        batch.extend(chunk.iter().map(&request));
        spent += time(|| {
            for request in batch.drain(..) {
                let mut service = service.clone();
                assert!(matches!(service.poll_ready(cx), Poll::Ready(Ok(()))));
                let response = pin!(service.call(request)).poll(cx);
                assert!(matches!(black_box(&response), Poll::Ready(Ok(r)) if r.status() == status));
            }
        });
    }
    spent.as_nanos() as f64 / inputs.len() as f64
}
