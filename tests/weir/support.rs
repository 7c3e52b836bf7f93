//! Requests, services and logs for tests that need no socket.

use std::convert::Infallible;
use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Router;
use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{Service, ServiceExt};
use tower_weir::*;

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) fn date(rfc_3339: &str) -> SystemTime {
    UNIX_EPOCH + secs(chrono::DateTime::parse_from_rfc3339(rfc_3339).unwrap().timestamp() as u64)
}

pub(crate) fn manual(quota: Quota) -> (RateLimiter, ManualClock) {
    let clock = ManualClock::new();
    (RateLimiter::builder(quota).clock(clock.clone()).build().unwrap(), clock)
}

pub(crate) fn layer_of<const N: usize>(limits: [Limit; N]) -> RateLimitLayer {
    limits
        .into_iter()
        .fold(RateLimitLayer::builder(), RateLimitLayerBuilder::limit)
        .build()
        .unwrap()
}

/// Answers 200, or the status in the `x-status` header, after the milliseconds in `x-delay`.
pub(crate) fn handlers() -> Router {
    Router::new().fallback(async |headers: http::HeaderMap| {
        let number = |name| headers.get(name)?.to_str().ok()?.parse::<u16>().ok();
        let (delay, status) = (number("x-delay"), number("x-status"));
        if let Some(delay) = delay {
            tokio::time::sleep(ms(delay.into())).await;
        }
        (http::StatusCode::from_u16(status.unwrap_or(200)).unwrap(), "ok")
    })
}

pub(crate) fn app(layer: &RateLimitLayer) -> Router {
    handlers().layer(layer.clone())
}

pub(crate) fn get(uri: &str) -> Request<Body> {
    Request::get(uri).body(Body::empty()).unwrap()
}

pub(crate) trait RequestExt: Sized {
    fn with(self, name: &'static str, value: impl AsRef<[u8]>) -> Self;
    fn holding(self, extension: impl Clone + Send + Sync + 'static) -> Self;

    fn sent_by(self, peer: &str) -> Self {
        self.holding(SocketAddr::new(peer.parse().unwrap(), 40_000))
    }
}

impl<B> RequestExt for Request<B> {
    fn with(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.headers_mut().append(name, value.as_ref().try_into().unwrap());
        self
    }

    fn holding(mut self, extension: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions_mut().insert(extension);
        self
    }
}

pub(crate) fn user(name: &str) -> Request<Body> {
    get("/").with("x-user", name)
}

pub(crate) fn by_user() -> Key {
    Key::header("x-user")
}

/// Reads a number from a header of the request, with 1 if it is absent.
pub(crate) fn number<T: std::str::FromStr + From<u8>>(
    name: &'static str,
) -> impl Fn(&http::request::Parts) -> T {
    move |head| {
        head.headers.get(name).and_then(|n| n.to_str().ok()?.parse().ok()).unwrap_or(1.into())
    }
}

pub(crate) fn priority_header(head: &http::request::Parts) -> Priority {
    match head.headers.get("x-priority").map(|value| value.as_bytes()) {
        Some(b"low") => Priority::Low,
        Some(b"high") => Priority::High,
        _ => Priority::Normal,
    }
}

pub(crate) trait App:
    Service<Request<Body>, Response = Response<Self::Body>, Error = Infallible> + Clone
{
    type Body;
}

impl<S, B> App for S
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + Clone,
{
    type Body = B;
}

pub(crate) async fn send<S: App>(app: &S, request: Request<Body>) -> Response<S::Body> {
    app.clone().oneshot(request).await.unwrap()
}

pub(crate) async fn status(app: &impl App, request: Request<Body>) -> u16 {
    send(app, request).await.status().as_u16()
}

pub(crate) async fn statuses(
    app: &impl App,
    requests: impl IntoIterator<Item = Request<Body>>,
) -> Vec<u16> {
    let mut statuses = Vec::new();
    for request in requests {
        statuses.push(status(app, request).await);
    }
    statuses
}

/// How many of `count` requests, sent one after another, get a 200.
pub(crate) async fn passing(
    app: &impl App,
    count: usize,
    request: impl Fn() -> Request<Body>,
) -> usize {
    let statuses = statuses(app, std::iter::repeat_with(request).take(count)).await;
    statuses.into_iter().filter(|status| *status == 200).count()
}

/// Sends all at once. Gives each one's status and the milliseconds until its answer.
pub(crate) async fn timed(
    app: &impl App,
    requests: impl IntoIterator<Item = Request<Body>>,
) -> Vec<(u16, u128)> {
    let start = tokio::time::Instant::now();
    let answer = async |request| (status(app, request).await, start.elapsed().as_millis());
    futures_util::future::join_all(requests.into_iter().map(answer)).await
}

pub(crate) fn header<B>(response: &Response<B>, name: &str) -> String {
    let lines = response.headers().get_all(name).into_iter().map(|line| line.to_str().unwrap());
    lines.collect::<Vec<_>>().join(", ")
}

pub(crate) fn rejection<B>(response: &Response<B>) -> &Rejection {
    response.extensions().get().expect("the response is no refusal")
}

pub(crate) async fn text<B: http_body::Body<Error: std::fmt::Debug>>(
    response: Response<B>,
) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

pub(crate) async fn remaining(
    layer: &RateLimitLayer,
    limit: &str,
    key: &(impl KeyValue + ?Sized),
) -> u64 {
    layer.handle(limit).unwrap().peek(key).await.unwrap().remaining()
}

pub(crate) fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// A future that has been polled once and is waiting.
pub(crate) fn started<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(poll_once(future.as_mut()).is_pending(), "it did not wait");
    future
}

/// Waits in real time for something that happens on another task or in another process.
pub(crate) async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds().await {
        assert!(start.elapsed() < secs(30), "never came true: {what}");
        tokio::time::sleep(ms(2)).await;
    }
}

/// What this thread logs while the value lives.
pub(crate) struct Logs(Written, #[expect(dead_code)] tracing::subscriber::DefaultGuard);

#[derive(Clone, Default)]
struct Written(Arc<Mutex<Vec<u8>>>);

impl io::Write for Written {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::Write::write(&mut *self.0.lock().unwrap(), bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Logs {
    pub(crate) fn capture() -> Self {
        // With one subscriber, tracing lets a thread that has none switch a callsite off for all.
        static SECOND: std::sync::OnceLock<tracing::Dispatch> = std::sync::OnceLock::new();
        SECOND.get_or_init(|| tracing_subscriber::fmt().with_writer(io::sink).finish().into());
        let written = Written::default();
        let writer = written.clone();
        let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone()).finish();
        Self(written, tracing::subscriber::set_default(subscriber))
    }

    pub(crate) fn count(&self, text: &str) -> usize {
        let written = self.0.0.lock().unwrap();
        String::from_utf8_lossy(&written).lines().filter(|line| line.contains(text)).count()
    }
}

/// `text` with a few characters changed, added or cut.
pub(crate) fn mangle(text: &str, rng: &mut fastrand::Rng) -> String {
    let mut characters: Vec<char> = text.chars().collect();
    for _ in 0..rng.usize(..4) {
        let (index, other) = (
            rng.usize(..=characters.len()),
            rng.choice("0199-+.,;=\"/ {}*%eA_[]".chars().collect::<Vec<_>>()).unwrap(),
        );
        match rng.u8(..4) {
            0 => characters.truncate(index),
            1 => characters.insert(index, other),
            _ => characters.get_mut(index).into_iter().for_each(|character| *character = other),
        }
    }
    characters.into_iter().collect()
}
