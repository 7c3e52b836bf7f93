//! A server with a rate limit on one route and pacing on another.
//!
//! `cargo run --example quickstart` serves, and `-- --demo` sends the requests itself.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use axum::routing::get;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tower_weir::*;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limited = RateLimitLayer::keyed(Key::peer_ip(), Quota::per_minute(3));
    let paced = RateLimitLayer::new(Quota::per_second(5).paced(Duration::from_secs(2)));
    let app = Router::new()
        .route("/", get(async || "hello\n").layer(limited))
        .route("/paced", get(async || "your turn\n").layer(paced));

    let listener = match TcpListener::bind("127.0.0.1:3000").await {
        Ok(listener) => listener,
        Err(_) => TcpListener::bind("127.0.0.1:0").await?,
    };
    let address = listener.local_addr()?;
    // Without the connect info there is no peer address to limit by.
    let server = axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>());

    if std::env::args().any(|argument| argument == "--demo") {
        tokio::spawn(server.into_future());
        return demo(address).await;
    }
    let url = format!("http://{address}");
    println!("Listening. Try these, and stop with Ctrl-C:\n");
    println!("  for n in 1 2 3 4; do curl -i {url}/; done");
    println!("  for n in 1 2 3 4 5; do curl -s -w '%{{time_total}} s\\n' {url}/paced & done");
    Ok(server.await?)
}

async fn demo(server: SocketAddr) -> Result<(), BoxError> {
    println!("Three a minute for each address:");
    for _ in 0..4 {
        show(server, "/").await?;
    }
    println!("\nFive at once, paced at five a second:");
    let requests: JoinSet<_> = (0..5).map(|_| show(server, "/paced")).collect();
    requests.join_all().await.into_iter().collect()
}

/// Sends one request and prints what comes back.
#[allow(clippy::disallowed_methods, reason = "it measures from outside")]
async fn show(server: SocketAddr, path: &str) -> Result<(), BoxError> {
    let (start, socket) = (Instant::now(), TokioIo::new(TcpStream::connect(server).await?));
    let (mut client, connection) = hyper::client::conn::http1::handshake(socket).await?;
    tokio::spawn(connection);
    let request = Request::get(path).header("host", server.to_string()).body(Body::empty())?;
    let (head, body) = client.send_request(request).await?.into_parts();
    let (status, took) = (head.status.as_u16(), start.elapsed().as_millis());
    let header = |name| Some(format!("  {name}: {}", head.headers.get(name)?.to_str().ok()?));
    let headers: String = ["ratelimit", "retry-after"].into_iter().filter_map(header).collect();
    let body = String::from_utf8(to_bytes(Body::new(body), 1_024).await?.into())?;
    let text = if head.status.is_success() { body.trim() } else { "refused" };
    println!("  {status} after {took:>3} ms{headers}  {text}");
    Ok(())
}
