//! Builds the router and its OpenAPI document together, so that neither has a route of its own.

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, on};
use coppice_protocol::api::ErrorBody;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use crate::Api;
use crate::idempotency::Repeat;

pub(crate) struct Routes {
    router: Router<Api>,
    paths: Value,
    schemas: SchemaGenerator,
}

/// Describes the route that was added last.
pub(crate) struct Operation<'a> {
    fields: &'a mut Value,
    schemas: &'a mut SchemaGenerator,
}

impl Routes {
    pub(crate) fn new() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|it| it.definitions_path = "/components/schemas".into());
        Self { router: Router::new(), paths: json!({}), schemas: settings.into_generator() }
    }

    /// `route` is a method and a path.
    pub(crate) fn add<H: Handler<T, Api>, T: 'static>(
        &mut self,
        route: &str,
        handler: H,
        summary: &str,
    ) -> Operation<'_> {
        let (method, path) = route.split_once(' ').expect("routes are written with a method");
        let filter =
            method.parse::<Method>().ok().and_then(|method| MethodFilter::try_from(method).ok());
        self.router = std::mem::take(&mut self.router)
            .route(path, on(filter.expect("that method exists"), handler));
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameter = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        let mut parameters: Vec<_> = names.map(parameter).collect();
        if method.parse().is_ok_and(|method| Repeat::of(&method, path).takes_key()) {
            let schema = json!({"type": "string", "minLength": 1, "maxLength": 255});
            parameters.push(json!({"name": "Idempotency-Key", "in": "header", "schema": schema}));
        }
        let error =
            json!({"description": "An error", "content": content::<ErrorBody>(&mut self.schemas)});
        let fields = &mut self.paths[path][method.to_ascii_lowercase()];
        *fields =
            json!({"summary": summary, "parameters": parameters, "responses": {"default": error}});
        Operation { fields, schemas: &mut self.schemas }
    }

    pub(crate) fn finish(mut self) -> (Router<Api>, Value) {
        let key = json!({"type": "apiKey", "in": "header", "name": "X-API-Key"});
        let security = json!({"key": key, "volume": {"type": "http", "scheme": "bearer"}});
        let document = json!({
            "openapi": "3.1.0",
            "info": {"title": "Coppice", "version": env!("CARGO_PKG_VERSION")},
            "security": [{"key": []}],
            "paths": self.paths,
            "components": {"schemas": self.schemas.take_definitions(true), "securitySchemes": security},
        });
        (self.router, document)
    }
}

fn content<T: JsonSchema>(schemas: &mut SchemaGenerator) -> Value {
    json!({"application/json": {"schema": schemas.subschema_for::<T>()}})
}

impl Operation<'_> {
    pub(crate) fn body<T: JsonSchema>(self) -> Self {
        self.fields["requestBody"] = json!({"content": content::<T>(self.schemas)});
        self
    }

    pub(crate) fn bytes(self) -> Self {
        self.fields["requestBody"] =
            json!({"content": {"application/octet-stream": {"schema": {"type": "string"}}}});
        self
    }

    pub(crate) fn query<T: JsonSchema>(self) -> Self {
        let schema = T::json_schema(self.schemas).to_value();
        let parameters =
            schema["properties"].as_object().into_iter().flatten().map(|(name, kind)| {
                let required =
                    schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
                json!({"name": name, "in": "query", "required": required, "schema": kind})
            });
        if let Some(known) = self.fields["parameters"].as_array_mut() {
            known.extend(parameters);
        }
        self
    }

    /// It takes no API key: nothing, or else the named scheme.
    pub(crate) fn keyless(self, scheme: Option<&str>) -> Self {
        self.fields["security"] = scheme.into_iter().map(|name| json!({name: []})).collect();
        self
    }

    pub(crate) fn gives<T: JsonSchema>(self, status: u16) -> Self {
        self.fields["responses"][status.to_string()] =
            json!({"description": "Success", "content": content::<T>(self.schemas)});
        self
    }

    pub(crate) fn fails<T: JsonSchema>(self) -> Self {
        self.fields["responses"]["default"]["content"] = content::<T>(self.schemas);
        self
    }

    /// Its success has no body, or none that is JSON.
    pub(crate) fn ends(self, status: u16) {
        self.fields["responses"][status.to_string()] = json!({"description": "Success"});
    }
}
