//! An API with a shared limit, a rate for each plan, and a monthly quota from each billing day.

mod support;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Router, middleware};
use tower_weir::*;

#[derive(Clone)]
struct Customer {
    id: u64,
    plan: &'static str,
    billing_day: u8,
}

async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let customer = match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
        Some(b"free-key") => Customer { id: 1, plan: "free", billing_day: 1 },
        Some(b"pro-key") => Customer { id: 2, plan: "pro", billing_day: 15 },
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(customer);
    Ok(request)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let customer = Key::extension(|customer: &Customer| customer.id);
    let rates = Plans::by(Key::extension_ref(|customer: &Customer| customer.plan))
        .plan("pro", Quota::per_minute(600))
        .otherwise(Quota::per_minute(2));
    let monthly = Plans::lookup(|request: &axum::http::request::Parts| {
        let customer =
            request.extensions.get::<Customer>().filter(|customer| customer.plan == "pro")?;
        Some(Quota::per_month(1_000_000).billing_day(customer.billing_day))
    });
    let limits = RateLimitLayer::builder()
        .limit(Limit::new("total", Quota::per_second(5_000)).hidden())
        .limit(Limit::new("rate", rates).by(customer.clone()))
        .limit(Limit::new("monthly", monthly.otherwise(Quota::per_month(1_000))).by(customer))
        .build()?;

    // The layer added last runs first, so the customer is known when the limits need it.
    let app = Router::new()
        .route("/", get(async || "data"))
        .layer(limits)
        .layer(middleware::map_request(authenticate));

    let server = support::Demo::start(app).await?;
    for key in ["free-key", "pro-key"] {
        println!("{key}:");
        for _ in 0..3 {
            server.show(server.get("/").header("x-api-key", key)).await?;
        }
    }
    Ok(())
}
