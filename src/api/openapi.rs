//! The OpenAPI description, generated from the table of routes and from their request and response types.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::access::AuthLevel;
use super::error::ErrorBody;
use super::messages::{self, MessagesError};
use super::route::Route;

pub fn description(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12().for_serialize();
    let mut generator =
        settings.with(|settings| settings.definitions_path = "/components/schemas".into()).into_generator();
    let mut paths = json!({});
    for route in routes {
        paths[route.path.replace("{*", "{")][route.method] = operation(route, &mut generator);
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "sconce", "version": env!("CARGO_PKG_VERSION"), "description": env!("CARGO_PKG_DESCRIPTION"),
        },
        "paths": paths,
        "components": {
            "schemas": generator.take_definitions(true),
            "securitySchemes": {
                "key": { "type": "http", "scheme": "bearer" },
                "x-api-key": { "type": "apiKey", "in": "header", "name": "x-api-key" },
            },
        },
    })
}

fn operation(route: &Route, generator: &mut SchemaGenerator) -> Value {
    let as_json = |schema| json!({ "application/json": { "schema": schema } });
    let mut response = match route.response {
        Some(describe) => as_json(describe(generator)),
        None => json!({ "text/plain": {} }),
    };
    if route.streams {
        response["text/event-stream"] = json!({});
    }
    let error = match messages::serves(route.path) {
        true => generator.subschema_for::<MessagesError>(),
        false => generator.subschema_for::<ErrorBody>(),
    };
    // A parameter is always a path's last segment.
    let (fixed, parameter) = route.path.split_once('{').map_or((route.path, None), |(fixed, name)| (fixed, Some(name)));
    let mut operation = json!({
        "operationId": format!("{}{}{}", route.method, fixed.replace(['/', '.'], "_"), parameter.map_or("", |_| "one")),
        "summary": route.summary,
        "responses": {
            "200": { "description": "The answer", "content": response },
            "default": { "description": "An error", "content": as_json(error) },
        },
    });
    if let Some(describe) = route.request {
        operation["requestBody"] =
            json!({ "required": route.auth != AuthLevel::Admin, "content": as_json(describe(generator)) });
    }
    if let Some(name) = parameter.map(|name| name.trim_matches(['*', '}'])) {
        operation["parameters"] =
            json!([{ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }]);
    }
    if route.auth != AuthLevel::None {
        // The empty alternative is for servers that have no key.
        operation["security"] = json!([{ "key": [] }, { "x-api-key": [] }, {}]);
    }
    operation
}
