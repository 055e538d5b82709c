//! Whom to trust and who we are: certificates, keys and tokens.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts};

const LARGEST_FILE: u64 = 16 << 20;

/// A file that a client cannot be made from.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {cause}; {remedy}", file.display())]
pub struct Error {
    pub file: PathBuf,
    pub cause: String,
    pub remedy: &'static str,
}

impl Error {
    pub(super) fn new(file: &Path, cause: impl Display, remedy: &'static str) -> Self {
        Self { file: file.to_owned(), cause: cause.to_string(), remedy }
    }
}

#[derive(Clone)]
pub enum Token {
    Fixed(String),
    /// Read for each request, since the kubelet replaces it before it expires.
    File(PathBuf),
}

impl Token {
    pub fn read(&self) -> Result<String, Error> {
        match self {
            Self::Fixed(token) => Ok(token.trim().to_owned()),
            Self::File(path) => Ok(String::from_utf8_lossy(&read(path)?).trim().to_owned()),
        }
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= LARGEST_FILE => Ok(bytes),
        Ok(_) => Err(Error::new(path, "it is over the limit of 16 MiB", "check the path")),
        Err(error) => Err(Error::new(path, error, "check that it is there, and mounted in a pod")),
    }
}

#[expect(deprecated, reason = "the post-quantum provider is a large C library to build and link")]
pub fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// PEM text, and the file to blame for it.
pub struct Pem {
    pub file: PathBuf,
    pub text: Vec<u8>,
}

impl Pem {
    pub fn read(file: PathBuf) -> Result<Self, Error> {
        Ok(Self { text: read(&file)?, file })
    }

    pub fn to_roots(&self) -> Result<RootCerts, Error> {
        Ok(RootCerts::new_with_certs(&owned(&self.certificates()?)))
    }

    pub fn to_identity(&self, key: &Self) -> Result<ClientCert, Error> {
        let bad_key = |cause: &dyn Display| {
            let cause = format!("the client's key cannot be used: {cause}");
            Error::new(&key.file, cause, "give the certificate's own key, as unencrypted PEM")
        };
        let chain = self.certificates()?;
        // The HTTP client would panic at its first request on a pair that does not match.
        let der = PrivateKeyDer::from_pem_slice(&key.text).map_err(|error| bad_key(&error))?;
        CertifiedKey::from_der(chain.clone(), der, &cryptography())
            .map_err(|error| bad_key(&error))?;
        let key = PrivateKey::from_pem(&key.text).map_err(|error| bad_key(&error))?;
        Ok(ClientCert::new_with_certs(&owned(&chain), key))
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.text).collect();
        found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
            Error::new(&self.file, "a certificate is missing or damaged", "give it as PEM")
        })
    }
}

fn owned(certificates: &[CertificateDer]) -> Vec<Certificate<'static>> {
    certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
}
