//! Guards a login by address and by the user name in the body.
//!
//! The tight limit is on a name at one address, so a stranger who guesses locks out only
//! themselves. The limit on a name alone is looser and has no ban: guesses from many addresses can
//! hold the owner up, but only by seconds once they stop.

mod support;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::extract::{ConnectInfo, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use serde_json::json;
use tower_weir::*;

#[derive(serde::Deserialize)]
struct Login {
    user: String,
    password: String,
}

struct Attempt {
    user: String,
    from: IpAddr,
}

async fn login(
    State(guesses): State<Budget<Attempt>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Json(login): Json<Login>,
) -> Result<StatusCode, Rejection> {
    // Count the name as the database will look it up, or each spelling gets its own budget.
    let attempt = Attempt { user: login.user.trim().to_lowercase(), from: peer.ip() };
    let reservation = guesses.reserve_for(&attempt, &attempt.user, 1).await?;
    if attempt.user == "ada" && login.password == "correct horse" {
        reservation.refund();
        return Ok(StatusCode::OK);
    }
    Ok(StatusCode::UNAUTHORIZED)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let pair = Key::from_ref(|attempt: &Attempt| &attempt.user)
        .and(Key::from_fn(|attempt: &Attempt| attempt.from));
    let guesses = Budget::builder_for()
        .limit(
            Limit::new("user-at-address", Quota::per_minute(3))
                .by(pair)
                .ban(Duration::from_secs(900)),
        )
        .limit(Limit::new("user", Quota::per_minute(10)))
        .build()?;
    // Against one address that tries many names.
    let by_address =
        Limit::new("address", Quota::per_hour(100)).by(Key::peer_ip()).count_failures();
    let by_address = RateLimitLayer::builder().limit(by_address.hidden()).build()?;
    let app = Router::new().route("/login", post(login).layer(by_address)).with_state(guesses);

    let server = support::Demo::start(app).await?;
    for (user, password) in [
        ("ada", "correct horse"),
        ("ada", "123"),
        ("Ada", "abc"),
        ("ADA ", "pass"),
        ("ada", "qwerty"),
    ] {
        print!("{user:>5} / {password:<14}");
        server.show(server.post("/login", json!({ "user": user, "password": password }))).await?;
    }
    Ok(())
}
