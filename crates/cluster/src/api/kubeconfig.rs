//! A client from the current context of a kubeconfig file.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use ureq::tls::{RootCerts, TlsConfig};

use super::credentials::{self, Pem, Token};
use super::{Client, Error};

impl Client {
    /// Takes a token, a token file or a client certificate. It runs no credential plugin.
    pub fn from_kubeconfig(path: &Path) -> Result<Self, Error> {
        let document = cpuherd_input::document("", &credentials::read(path)?).map_err(|error| {
            let line = error.problems.first().and_then(|problem| problem.line);
            // The parser's own words could quote a secret.
            let place = line.map(|line| format!(" at line {line}")).unwrap_or_default();
            Error::new(path, format!("it is not one YAML document{place}"), "give a kubeconfig")
        })?;
        let file = Kubeconfig { path, top: document.value };
        let context = file.named("context", &file.top["current-context"])?;
        let cluster = file.named("cluster", &context["cluster"])?;
        let user = match text(context, "user") {
            Some(_) => file.named("user", &context["user"])?,
            None => &Value::Null,
        };
        let unsupported = ["exec", "auth-provider", "username", "as"];
        if let Some(key) = unsupported.into_iter().find(|&key| !user[key].is_null()) {
            let cause =
                format!("its user signs in through `{key}`, which cpuherd does not support");
            return Err(Error::new(
                path,
                cause,
                "give a token, a tokenFile or a client certificate",
            ));
        }

        let server = file.server(cluster)?;
        let is_secure = server.starts_with("https:");
        let is_unchecked = cluster["insecure-skip-tls-verify"] == true;
        let roots = match file.pem(cluster, "certificate-authority")? {
            Some(authority) => authority.to_roots()?,
            None if is_unchecked || !is_secure => RootCerts::new_with_certs(&[]),
            None => {
                let remedy = "set certificate-authority, since cpuherd has no roots of its own";
                return Err(Error::new(path, "its cluster names no authority", remedy));
            }
        };
        let pair = (file.pem(user, "client-certificate")?, file.pem(user, "client-key")?);
        let identity = match pair {
            (Some(certificate), Some(key)) => Some(certificate.to_identity(&key)?),
            (None, None) => None,
            _ => {
                let remedy = "give both client-certificate and client-key";
                return Err(Error::new(path, "its user has half of a key pair", remedy));
            }
        };
        let token = (text(user, "tokenFile").map(|name| Token::File(file.beside(name))))
            .or_else(|| text(user, "token").map(|token| Token::Fixed(token.to_owned())))
            // As kubectl does, keep a token off a connection that others can read.
            .filter(|_| is_secure);
        let tls = TlsConfig::builder()
            .root_certs(roots)
            .client_cert(identity)
            .disable_verification(is_unchecked);
        Self::new(server, tls, token)
    }
}

struct Kubeconfig<'a> {
    path: &'a Path,
    top: Value,
}

impl Kubeconfig<'_> {
    /// A context, cluster or user, from the list of its kind.
    fn named(&self, kind: &str, name: &Value) -> Result<&Value, Error> {
        let list = self.top[format!("{kind}s")].as_array().into_iter().flatten();
        let found = list.filter(|_| name.is_string()).find(|entry| entry["name"] == *name);
        found.map(|entry| &entry[kind]).ok_or_else(|| {
            let cause = match name.as_str() {
                None | Some("") => format!("it chooses no {kind}"),
                Some(name) => format!("it has no {kind} {name:?}"),
            };
            Error::new(self.path, cause, "check it with `kubectl config view --minify`")
        })
    }

    fn server<'a>(&self, cluster: &'a Value) -> Result<&'a str, Error> {
        let is_url = |server: &&str| {
            server
                .parse()
                .is_ok_and(|url: http::Uri| matches!(url.scheme_str(), Some("http" | "https")))
        };
        text(cluster, "server").filter(is_url).ok_or_else(|| {
            Error::new(self.path, "its cluster's server is not a URL", "write https://HOST:PORT")
        })
    }

    /// From `KEY-data`, or else from the file that `KEY` names.
    fn pem(&self, section: &Value, key: &str) -> Result<Option<Pem>, Error> {
        let Some(data) = text(section, &format!("{key}-data")) else {
            return text(section, key).map(|name| Pem::read(self.beside(name))).transpose();
        };
        let text = STANDARD.decode(data.split_whitespace().collect::<String>()).map_err(|_| {
            Error::new(self.path, format!("{key}-data is not base64"), "copy it again, whole")
        })?;
        Ok(Some(Pem { file: self.path.to_owned(), text }))
    }

    fn beside(&self, name: &str) -> PathBuf {
        self.path.parent().unwrap_or(self.path).join(name)
    }
}

fn text<'a>(section: &'a Value, key: &str) -> Option<&'a str> {
    section[key].as_str().filter(|text| !text.is_empty())
}
