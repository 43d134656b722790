//! Builds an object_store client from a connection's URL.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder as AzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder as GcsBuilder;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, RetryConfig};
use tailrace_config::{Address, is_loopback};
use tailrace_model::{Error, Result, format_error_chain};

const CREDENTIAL_PARAMETERS: [&str; 3] = ["anonymous", "sas_token", "service_account"];

type Settings = Vec<(String, String)>;

pub fn get_local_path(address: &Address) -> Option<String> {
    let host = address.hosts.first().map_or("", |(host, _)| host.as_str());
    (address.scheme == "file").then(|| format!("{host}/{}", address.path))
}

pub fn open_object_store(mut address: Address, create_directory: bool) -> Result<Arc<dyn ObjectStore>> {
    if let Some(path) = &get_local_path(&address) {
        address.check_no_unknown_parameters()?;
        let result = if create_directory { std::fs::create_dir_all(path) } else { std::fs::read_dir(path).map(drop) };
        result.map_err(|error| match super::is_disk_full(&error) {
            true => Error::transient(format!("the disk of {path} is full; free some space")),
            false => Error::permanent(format!("cannot open the directory {path}: {error}")),
        })?;
        let store =
            LocalFileSystem::new_with_prefix(path).map_err(|error| Error::permanent(format_error_chain(&error)))?;
        // A source's empty directory is not removed, because new files are delivered into it.
        return Ok(Arc::new(store.with_fsync(true).with_automatic_cleanup(create_directory)));
    }
    let [(bucket, None)] = &address.hosts.clone()[..] else {
        return Err(Error::usage("write the URL as s3://bucket/prefix, and a server's own address as ?endpoint=URL"));
    };
    // If the URL has credentials, ignore the keys, session token and endpoint in the environment.
    let has_credentials =
        address.user.is_some() || address.parameters.iter().any(|(key, _)| CREDENTIAL_PARAMETERS.contains(&&**key));
    let settings = take_settings(&mut address)?;
    // Few retries here: the scheduler retries with a longer timeout.
    let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_mins(1), ..RetryConfig::default() };
    match address.scheme.as_str() {
        "gs" => {
            let builder = if has_credentials { GcsBuilder::new() } else { GcsBuilder::from_env() };
            let builder = builder.with_bucket_name(bucket).with_retry(retry);
            add_prefix(apply_settings(builder, settings, GcsBuilder::with_config)?.build(), &address.path)
        }
        "az" => {
            let builder = if has_credentials { AzureBuilder::new() } else { AzureBuilder::from_env() };
            let builder = builder.with_container_name(bucket).with_retry(retry);
            add_prefix(apply_settings(builder, settings, AzureBuilder::with_config)?.build(), &address.path)
        }
        _ => {
            let builder = if has_credentials { AmazonS3Builder::new() } else { AmazonS3Builder::from_env() };
            let builder = builder.with_bucket_name(bucket).with_retry(retry);
            add_prefix(apply_settings(builder, settings, AmazonS3Builder::with_config)?.build(), &address.path)
        }
    }
}

fn add_prefix(client: object_store::Result<impl ObjectStore>, prefix: &str) -> Result<Arc<dyn ObjectStore>> {
    let client = client.map_err(|error| Error::usage(format_error_chain(&error)))?;
    Ok(Arc::new(PrefixStore::new(client, super::parse_object_path(prefix)?)))
}

/// Removes the credentials and parameters from `address`, and returns them under object_store's option names.
fn take_settings(address: &mut Address) -> Result<Settings> {
    let [user_key, password_key] =
        if address.scheme == "az" { ["account_name", "account_key"] } else { ["access_key_id", "secret_access_key"] };
    let mut options = vec![(user_key, address.user.take()), (password_key, address.password.take())];
    options.push(("skip_signature", address.take_parameter("anonymous")));
    if let Some(endpoint) = address.take_parameter("endpoint") {
        let build_endpoint_error = || Error::usage("write the `endpoint` as https://host:port");
        let server = Address::parse(&endpoint).map_err(|_| build_endpoint_error())?;
        let [(host, _)] = &server.hosts[..] else { return Err(build_endpoint_error()) };
        let is_http = server.scheme == "http";
        if is_http && !is_loopback(host) && address.take_parameter("allow_http").as_deref() != Some("true") {
            let message = format!("the endpoint {endpoint} is not encrypted; use https://, or add allow_http=true");
            return Err(Error::usage(message));
        }
        options.push(("allow_http", Some(is_http.to_string())));
        options.push((if address.scheme == "gs" { "base_url" } else { "endpoint" }, Some(endpoint)));
    }
    let options = options.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
    Ok(options.chain(std::mem::take(&mut address.parameters)).collect())
}

fn apply_settings<B, K: FromStr>(builder: B, settings: Settings, set_option: fn(B, K, String) -> B) -> Result<B> {
    settings.into_iter().try_fold(builder, |builder, (key, value)| {
        let key = key.parse().map_err(|_| Error::usage(format!("the URL has the unknown parameter \"{key}\"")))?;
        Ok(set_option(builder, key, value))
    })
}
