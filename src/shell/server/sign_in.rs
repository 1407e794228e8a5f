//! TLS, users and SCRAM.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use pgwire::api::auth::sasl::SASLAuthStartupHandler;
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, ScramAuth, gen_salted_password};
use pgwire::api::auth::{AuthSource, LoginInfo, Password, ServerParameterProvider, StartupHandler};
use pgwire::api::{ClientInfo, PgWireConnectionState};
use pgwire::error::{PgWireError, PgWireResult};
use pgwire::messages::PgWireFrontendMessage as Frontend;
use pgwire::tokio::TlsAcceptor;
use pgwire::tokio::tokio_rustls::rustls::ServerConfig;
use pgwire::tokio::tokio_rustls::rustls::crypto::ring;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use uuid::Uuid;

use super::settings::Settings;
use super::wire::{Failure, PROTOCOL_VIOLATION, Result, Wire};
use crate::messages::note;

pub const OWNER: &str = "runfold";
const READER: &str = "reader";
const INVALID_PASSWORD: &str = "28P01";

#[expect(deprecated, reason = "the object stores use ring too, and the other provider needs CMake to build")]
pub fn tls(chain: &Path, key: &Path) -> crate::Result<TlsAcceptor> {
    let unusable =
        |file: &Path, error: &dyn std::error::Error| format!("can't use {} for TLS: {error}", file.display());
    let certificates =
        CertificateDer::pem_file_iter(chain).and_then(Iterator::collect).map_err(|error| unusable(chain, &error))?;
    let private = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, &error))?;
    let config =
        ServerConfig::builder_with_provider(ring::default_provider().into()).with_safe_default_protocol_versions()?;
    let config = config.with_no_client_auth().with_single_cert(certificates, private);
    let mut config = config.map_err(|error| unusable(chain, &error))?;
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(Arc::new(config).into())
}

/// Each user's salted password. Anyone else is checked against one that nobody knows.
pub struct Users {
    salt: Uuid,
    known: HashMap<&'static str, Vec<u8>>,
    unknown: Vec<u8>,
}

impl std::fmt::Debug for Users {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_list().entries(self.known.keys()).finish()
    }
}

impl Users {
    pub fn from_environment(with_reader: bool) -> crate::Result<Self> {
        let (salt, generate) = (Uuid::new_v4(), || Uuid::new_v4().simple().to_string());
        let salted = |password: &str| gen_salted_password(password, salt.as_bytes(), SCRAM_ITERATIONS);
        let mut known = HashMap::new();
        let users = [(OWNER, "RUNFOLD_PASSWORD"), (READER, "RUNFOLD_READER_PASSWORD")];
        for (user, variable) in users.into_iter().take(1 + usize::from(with_reader)) {
            let password = match std::env::var(variable) {
                Ok(password) if !password.is_empty() => password,
                Err(std::env::VarError::NotPresent) => {
                    let password = generate();
                    note(format_args!("Password for {user}: {password} (set {variable} to choose one)"));
                    password
                }
                _ => return Err(format!("{variable} is empty or is not text").into()),
            };
            known.insert(user, salted(&password));
        }
        Ok(Self { salt, known, unknown: salted(&generate()) })
    }
}

#[async_trait]
impl AuthSource for Users {
    async fn get_password(&self, login: &LoginInfo) -> PgWireResult<Password> {
        let salted = login.user().and_then(|user| self.known.get(user)).unwrap_or(&self.unknown);
        Ok(Password::new(Some(self.salt.as_bytes().to_vec()), salted.clone()))
    }
}

struct Reported(HashMap<String, String>);

impl ServerParameterProvider for Reported {
    fn server_parameters<C: ClientInfo>(&self, _: &C) -> Option<HashMap<String, String>> {
        Some(self.0.clone())
    }
}

/// Runs the exchange that `startup` begins. It ends with the first `ReadyForQuery`.
pub async fn authenticate(wire: &mut Wire, users: &Arc<Users>, settings: &Settings, startup: Frontend) -> Result {
    let handler = SASLAuthStartupHandler::new(Arc::new(Reported(settings.reported().collect())))
        .with_scram(ScramAuth::new(Arc::clone(users) as _));
    let mut message = startup;
    loop {
        handler.on_startup(&mut wire.socket, message).await.map_err(|error| match error {
            PgWireError::InvalidPassword(_) => Failure::fatal(
                INVALID_PASSWORD,
                format!("password authentication failed for user \"{}\"", settings.user),
            ),
            other => Failure::fatal(PROTOCOL_VIOLATION, other),
        })?;
        if matches!(wire.socket.state(), PgWireConnectionState::ReadyForQuery) {
            return Ok(());
        }
        message = wire.receive().await?;
        if !matches!(message, Frontend::PasswordMessageFamily(_)) {
            return Err(Failure::fatal(PROTOCOL_VIOLATION, "a password was expected"));
        }
    }
}
