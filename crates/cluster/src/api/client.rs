//! Requests to the API server.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::time::Duration;
use std::{env, fmt};

use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::tls::{TlsConfig, TlsConfigBuilder};
use ureq::{Agent, Body, RequestBuilder};

use super::credentials::{self, Error, Pem, Token};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(20));
/// A sound watch has a bookmark about once a minute, so one that is this quiet has been cut.
const LONGEST_SILENCE: Option<Duration> = Some(Duration::from_secs(150));
const BUFFER: usize = 16 << 10;

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    server: String,
    token: Option<Token>,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{message} (status {status})")]
    Refused { status: u16, message: String },
    #[error(transparent)]
    Network(#[from] ureq::Error),
    #[error("its answer cannot be read: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error(transparent)]
    Token(#[from] Error),
}

impl Failure {
    pub fn status(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }
}

impl Client {
    /// The client of a pod's service account. `None` outside a pod.
    pub fn in_cluster() -> Result<Option<Self>, Error> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let Some(host) = variable("KUBERNETES_SERVICE_HOST") else { return Ok(None) };
        let server = address(&host, variable("KUBERNETES_SERVICE_PORT").as_deref());
        let folder = Path::new(SERVICE_ACCOUNT);
        let tls = TlsConfig::builder().root_certs(Pem::read(folder.join("ca.crt"))?.to_roots()?);
        Self::new(&server, tls, Some(Token::File(folder.join("token")))).map(Some)
    }

    pub(super) fn new(
        server: &str,
        tls: TlsConfigBuilder,
        token: Option<Token>,
    ) -> Result<Self, Error> {
        token.as_ref().map(Token::read).transpose()?;
        let agent = Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(credentials::cryptography()).build())
            .user_agent(concat!("cpuherd/", env!("CARGO_PKG_VERSION")))
            .accept("application/json")
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0)
            .timeout_connect(TIMEOUT)
            .timeout_per_write(TIMEOUT)
            .timeout_recv_response(TIMEOUT)
            .timeout_per_read(LONGEST_SILENCE)
            .max_response_header_size(BUFFER)
            .input_buffer_size(BUFFER)
            .output_buffer_size(BUFFER)
            .build()
            .new_agent();
        Ok(Self { agent, server: server.trim_end_matches('/').to_owned(), token })
    }

    /// The body as it arrives, so that no list or watch is ever held whole.
    pub(super) fn get(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<impl BufRead + use<>, Failure> {
        let request = self.agent.get(self.url(path)).query_pairs(query.iter().copied());
        accepted(self.signed(request)?.call()?)
    }

    pub(super) fn create(&self, path: &str, object: &Value) -> Result<(), Failure> {
        let request = self.agent.post(self.url(path)).content_type("application/json");
        let mut created = accepted(self.signed(request)?.send(object.to_string())?)?;
        // Only a connection that was read to its end is used again.
        std::io::copy(&mut created, &mut std::io::sink()).ok();
        Ok(())
    }

    /// Gives the object as the patch left it.
    pub(super) fn patch<T: DeserializeOwned>(
        &self,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<T, Failure> {
        let request = self.agent.patch(self.url(path)).content_type(content_type);
        Ok(serde_json::from_reader(accepted(self.signed(request)?.send(body.to_string())?)?)?)
    }

    fn url(&self, path: &str) -> String {
        format!("{}/api/v1/{path}", self.server)
    }

    fn signed<B>(&self, request: RequestBuilder<B>) -> Result<RequestBuilder<B>, Error> {
        Ok(match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {}", token.read()?)),
            None => request,
        })
    }
}

/// Leaves out the credentials.
impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("server", &self.server).finish_non_exhaustive()
    }
}

fn accepted(response: http::Response<Body>) -> Result<impl BufRead, Failure> {
    let status = response.status();
    let body = BufReader::new(response.into_body().into_reader());
    if status.is_success() {
        return Ok(body);
    }
    let said: Value = serde_json::from_reader(body.take(BUFFER as u64)).unwrap_or_default();
    let message = said["message"].as_str().or(status.canonical_reason()).unwrap_or("refused");
    Err(Failure::Refused { status: status.as_u16(), message: message.to_owned() })
}

fn address(host: &str, port: Option<&str>) -> String {
    let port = port.unwrap_or("443");
    if host.parse::<std::net::Ipv6Addr>().is_ok() {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_service_address_gets_brackets() {
        assert_eq!(address("fd00::1", Some("6443")), "https://[fd00::1]:6443");
        assert_eq!(address("10.96.0.1", None), "https://10.96.0.1:443");
    }
}
