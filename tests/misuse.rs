//! Code that must not compile, and what the compiler must say. `tests/run` checks it.

#[cfg(misuse)]
fn misuse() {
    use tower_weir::*;

    // error: this is a builder, not a layer: call `.build()?` on it
    let _: axum::Router = axum::Router::new().layer(RateLimitLayer::builder());

    // error: no method named `status` found for struct `ThrottleLayerBuilder
    client::ThrottleLayer::builder().status(http::StatusCode::GONE);

    // error: no method named `grpc_code` found for struct `CircuitBreakerLayerBuilder
    CircuitBreakerLayer::builder().grpc_code(8);

    // error: no method named `store` found for struct `PressureLayerBuilder
    PressureLayer::builder().store(Store::memory());

    // error: no method named `degrade` found for struct `BudgetBuilder
    Budget::builder().degrade();
}
