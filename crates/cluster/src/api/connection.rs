//! A client of the API server that takes up new credentials as they are rotated.
//!
//! `kube` reads a token file and a pod's CA again by itself. A kubeconfig's certificates, and one
//! from a login command, it reads only once, so its client is replaced when they change.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::uri::Scheme;
use http::{Request, Response};
use kube::client::retry::RetryPolicy;
use kube::client::{AuthError, Body};
use kube::config::{AuthInfo, ExecInteractiveMode, KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tower::retry::Retry;
use tower::{BoxError, service_fn};

use crate::Network;

const TIMEOUT: Duration = Duration::from_secs(20);
/// A sound watch has a bookmark about once a minute, so one that is this quiet has been cut.
const LONGEST_SILENCE: Duration = Duration::from_secs(150);
/// Of a request that gets 429, 503 or 504. Each waits at least as long as `Retry-After` says.
const RETRIES: u32 = 5;
const RETRY_DELAYS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));
const LARGEST_KUBECONFIG: u64 = 16 << 20;
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A file that a client cannot be made from.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {cause}; {remedy}", file.display())]
pub struct CredentialsError {
    pub file: PathBuf,
    pub cause: String,
    pub remedy: &'static str,
}

#[derive(Clone)]
pub struct ApiConnection(pub(super) Client);

struct Renewing {
    /// `None` in a pod, which has its service account.
    kubeconfig: Option<PathBuf>,
    current: Mutex<Option<Credentials>>,
}

struct Credentials {
    client: Client,
    /// The files that it was made from, and when each had been changed.
    files: Vec<(PathBuf, Option<SystemTime>)>,
}

impl ApiConnection {
    /// `None` outside a pod, unless there is a `kubeconfig`. Nothing is sent yet.
    pub fn open(network: &Network, kubeconfig: Option<&Path>) -> Result<Option<Self>, BoxError> {
        let is_in_pod =
            std::env::var_os("KUBERNETES_SERVICE_HOST").is_some_and(|it| !it.is_empty());
        if kubeconfig.is_none() && !is_in_pod {
            return Ok(None);
        }
        let kubeconfig = kubeconfig.map(std::path::absolute).transpose()?;
        let renewing = Arc::new(Renewing { kubeconfig, current: Mutex::default() });
        network.0.block_on(async {
            let (config, files) = renewing.read().await?;
            // A login command may need the network, so it does not hold up the start.
            if config.auth_info.exec.is_none() {
                *renewing.current.lock().await = Some(renewing.log_in(config, files).await?);
            }
            let policy = RetryPolicy::new(RETRY_DELAYS.0, RETRY_DELAYS.1, RETRIES, true)?;
            let send = service_fn(move |request| Arc::clone(&renewing).send(request));
            Ok(Some(Self(Client::new(Retry::new(policy, send), ""))))
        })
    }
}

fn modified(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|about| about.modified()).ok()
}

impl Credentials {
    fn are_current(&self) -> bool {
        let expiry = self.client.valid_until().map(SystemTime::from);
        expiry.is_none_or(|expiry| SystemTime::now() + TIMEOUT < expiry)
            && self.files.iter().all(|(file, then)| modified(file) == *then)
    }
}

impl Renewing {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let sent = async { Ok(self.client().await?.send(request).await?) };
        timeout(TIMEOUT, sent).await.map_err(|_| format!("no answer within {TIMEOUT:?}"))?
    }

    async fn client(&self) -> Result<Client, CredentialsError> {
        let mut current = self.current.lock().await;
        if let Some(credentials) = current.as_ref().filter(|it| it.are_current()) {
            return Ok(credentials.client.clone());
        }
        let renewed = async {
            let (config, files) = self.read().await?;
            self.log_in(config, files).await
        };
        match renewed.await {
            Ok(renewed) => Ok(current.insert(renewed).client.clone()),
            // A certificate and its key may be half replaced. The old ones work until they expire.
            Err(error) => current.as_ref().map(|old| old.client.clone()).ok_or(error),
        }
    }

    async fn read(&self) -> Result<(Config, Vec<(PathBuf, Option<SystemTime>)>), CredentialsError> {
        let mut files = Vec::new();
        let mut config = if let Some(path) = &self.kubeconfig {
            if path.metadata().is_ok_and(|about| about.len() > LARGEST_KUBECONFIG) {
                return Err(self.error("it is over the limit of 16 MiB", "check the path"));
            }
            files.push((path.clone(), modified(path)));
            let unusable = |error| self.unusable(&error);
            let file = Kubeconfig::read_from(path).map_err(unusable)?;
            let clusters = file.clusters.iter().filter_map(|named| named.cluster.as_ref());
            let users = file.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
            let names = (clusters.map(|cluster| &cluster.certificate_authority))
                .chain(users.flat_map(|user| [&user.client_certificate, &user.client_key]));
            files.extend(names.flatten().map(|name| (name.into(), modified(name.as_ref()))));
            let options = KubeConfigOptions::default();
            Config::from_custom_kubeconfig(file, &options).await.map_err(unusable)?
        } else {
            Config::incluster().map_err(|error| self.error(error, "mount it in the pod"))?
        };
        let Some(scheme) = config.cluster_url.scheme() else {
            return Err(self.error("its cluster's server is not a URL", "write https://HOST:PORT"));
        };
        if let Some(exec) = &mut config.auth_info.exec {
            exec.interactive_mode = Some(ExecInteractiveMode::Never);
        }
        if *scheme != Scheme::HTTPS {
            // As kubectl does, keep credentials off a connection that others can read.
            config.auth_info = AuthInfo::default();
        }
        if *scheme != Scheme::HTTPS || config.accept_invalid_certs {
            // Or the host's roots would be loaded for nothing, and an image may have none.
            config.root_cert.get_or_insert_default();
        }
        (config.read_timeout, config.reset_reader_on_write) = (Some(LONGEST_SILENCE), true);
        config.default_retry = false;
        let agent = concat!("cpuherd/", env!("CARGO_PKG_VERSION"));
        config.headers.push((http::header::USER_AGENT, http::HeaderValue::from_static(agent)));
        Ok((config, files))
    }

    async fn log_in(
        &self,
        config: Config,
        files: Vec<(PathBuf, Option<SystemTime>)>,
    ) -> Result<Credentials, CredentialsError> {
        let remedy = "check that `kubectl get nodes` works with it";
        match spawn_blocking(|| Client::try_from(config).map_err(Box::new)).await {
            Ok(Ok(client)) => Ok(Credentials { client, files }),
            Ok(Err(error)) => Err(self.error(without_secrets(&error), remedy)),
            Err(error) => Err(self.error(error, remedy)),
        }
    }

    fn unusable(&self, error: &KubeconfigError) -> CredentialsError {
        match error {
            KubeconfigError::ReadConfig(error, _) => {
                self.error(error, "check that it is there, and mounted in a pod")
            }
            // The parser's own words could quote a secret.
            KubeconfigError::Parse(error) => {
                let place = error.location().map(|at| format!(" at line {}", at.line()));
                let cause = format!("it cannot be read{}", place.unwrap_or_default());
                self.error(cause, "give a kubeconfig, as `kubectl config view --raw` prints one")
            }
            _ => self.error(error, "check it with `kubectl config view --minify`"),
        }
    }

    fn error(&self, cause: impl std::fmt::Display, remedy: &'static str) -> CredentialsError {
        let file = self.kubeconfig.clone().unwrap_or(SERVICE_ACCOUNT.into());
        CredentialsError { file, cause: cause.to_string(), remedy }
    }
}

/// `kube` quotes a login command's environment and its output.
pub(super) fn without_secrets(error: &kube::Error) -> String {
    match error {
        kube::Error::Auth(AuthError::AuthExecRun { out, .. }) => {
            let complaint = String::from_utf8_lossy(&out.stderr);
            format!("its login command failed ({}): {}", out.status, complaint.trim())
        }
        kube::Error::Auth(AuthError::AuthExecParse(_)) => {
            "its login command printed no ExecCredential".to_owned()
        }
        _ => error.to_string(),
    }
}
