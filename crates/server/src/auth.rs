//! Access control for a server's port.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, Version, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use subtle::ConstantTimeEq;
use tonic::Status;

#[derive(Clone)]
pub struct AccessPolicy {
    pub token: Option<Arc<str>>,
    /// Whether the server requires neither a token nor a client certificate, and relies on listening on loopback.
    pub is_unauthenticated: bool,
}

/// Health checks need no token, since Kubernetes probes cannot send one.
pub async fn authorize_request(State(policy): State<AccessPolicy>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let get_header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    // Browsers use HTTP/2 only over TLS, where the certificate authenticates the host name.
    let may_be_browser = request.version() != Version::HTTP_2 && request.uri().path() != "/metrics";
    if policy.is_unauthenticated && may_be_browser && !is_localhost_or_ip(get_header(header::HOST)) {
        let reason = "without a token, this page opens only as localhost or by its address";
        return (StatusCode::FORBIDDEN, reason).into_response();
    }
    let provided = extract_token(get_header(header::AUTHORIZATION), request.method().is_safe()).unwrap_or_default();
    let is_allowed = policy.token.as_ref().is_none_or(|token| provided.ct_eq(token.as_bytes()).into());
    if is_allowed || request.uri().path().starts_with("/grpc.health.v1.Health/") {
        return next.run(request).await;
    }
    if get_header(header::CONTENT_TYPE).starts_with("application/grpc") {
        return Status::unauthenticated("the token is missing or wrong").into_http();
    }
    let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"Tailrace\", charset=\"UTF-8\"")];
    (StatusCode::UNAUTHORIZED, challenge, "give the cluster's token as the password").into_response()
}

/// A browser resends a Basic password automatically, so the token is accepted in that form only if `is_read_only`.
fn extract_token(authorization: &str, is_read_only: bool) -> Option<Vec<u8>> {
    match authorization.split_once(' ')? {
        ("Bearer", token) => Some(token.into()),
        ("Basic", credentials) if is_read_only => {
            STANDARD.decode(credentials).ok()?.splitn(2, |byte| *byte == b':').nth(1).map(<[u8]>::to_vec)
        }
        _ => None,
    }
}

/// Prevents DNS rebinding, in which a site resolves its name to loopback to read the page through a visitor's browser.
fn is_localhost_or_ip(host: &str) -> bool {
    let is_allowed_name = |name: &str| name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    host.is_empty() || host.parse::<Authority>().is_ok_and(|authority| is_allowed_name(authority.host()))
}
