//! Three server processes share one limit through Redis.
//!
//! `cargo run --example shared_limit --features redis -- redis://127.0.0.1:6379`

mod support;

use std::process::Stdio;

use axum::Router;
use tokio::io::{AsyncBufReadExt, BufReader};
use tower_weir::*;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut arguments = std::env::args().skip(1);
    let url = arguments
        .next()
        .ok_or("give the URL of a running Redis, such as redis://127.0.0.1:6379")?;
    if arguments.next().is_some() {
        return serve(&url).await;
    }

    let mut servers = Vec::new();
    for _ in 0..3 {
        let mut command = tokio::process::Command::new(std::env::current_exe()?);
        let mut process =
            command.args([&url, "serve"]).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let address =
            BufReader::new(process.stdout.take().ok_or("no output")?).lines().next_line().await?;
        servers
            .push((support::Demo::at(address.ok_or("a server did not start")?.parse()?)?, process));
    }
    for (server, _) in servers.iter().cycle().take(7) {
        server.show(server.get("/")).await?;
    }
    Ok(())
}

async fn serve(url: &str) -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let limit = RateLimitLayer::builder()
        .limit(Limit::new("total", Quota::per_minute(5)))
        .store(RedisStore::new(url, "example")?)
        .build()?;
    let app =
        Router::new().fallback(async || format!("process {}", std::process::id())).layer(limit);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}
