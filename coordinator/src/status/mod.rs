//! The coordinator's status page. Its files are static, and its script renders the response of `/status.json`.

use axum::Router;
use axum::extract::Query;
use axum::http::{StatusCode, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde::Deserialize;

use crate::Coordinator;

const STATIC_FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/status.css", "text/css; charset=utf-8", include_str!("status.css")),
    ("/status.js", "text/javascript; charset=utf-8", include_str!("status.js")),
];

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[derive(Deserialize)]
struct StatusQuery {
    run: Option<String>,
}

pub fn build_router(coordinator: Coordinator) -> Router {
    let files = STATIC_FILES.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, content_type)], text)))
    });
    let overview = async move |Query(StatusQuery { run })| match coordinator.get_overview(run.as_deref()).await {
        Ok(overview) => axum::Json(overview).into_response(),
        // Behind a load balancer, the next connection may reach the leader.
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, [(header::CONNECTION, "close")], error.message).into_response(),
    };
    let security_headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let add_headers = move |response: Response| std::future::ready((security_headers.clone(), response));
    files.route("/status.json", get(overview)).layer(map_response(add_headers))
}
