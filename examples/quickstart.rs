//! A server with a rate limit on one route and pacing on another.
//!
//! `cargo run --example quickstart` serves, and `-- --demo` sends the requests itself.

mod support;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tower_weir::*;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limited = RateLimitLayer::keyed(Key::peer_ip(), Quota::per_minute(3));
    let paced = RateLimitLayer::new(Quota::per_second(5).paced(Duration::from_secs(2)));
    let app = Router::new()
        .route("/", get(async || "hello\n").layer(limited))
        .route("/paced", get(async || "your turn\n").layer(paced));

    if std::env::args().any(|argument| argument == "--demo") {
        let server = support::Demo::start(app).await?;
        println!("Three a minute for each address:");
        for _ in 0..4 {
            server.show(server.get("/")).await?;
        }
        println!("\nFive at once, paced at five a second:");
        return server.show_all((0..5).map(|_| server.get("/paced"))).await;
    }

    let listener = match tokio::net::TcpListener::bind("127.0.0.1:3000").await {
        Ok(listener) => listener,
        Err(_) => tokio::net::TcpListener::bind("127.0.0.1:0").await?,
    };
    let url = format!("http://{}", listener.local_addr()?);
    println!("Listening. Try these, and stop with Ctrl-C:\n");
    println!("  for n in 1 2 3 4; do curl -i {url}/; done");
    println!("  for n in 1 2 3 4 5; do curl -s -w '%{{time_total}} s\\n' {url}/paced & done");
    // Without the connect info there is no peer address to limit by.
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
