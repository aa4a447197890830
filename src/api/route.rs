//! One entry of the table of routes: its handler, its auth level, and the schemas for the OpenAPI description.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::{MethodRouter, delete, get, post};
use schemars::{JsonSchema, SchemaGenerator};

use super::Server;
use super::access::AuthLevel;
use crate::fields::SchemaFn;

pub struct Route {
    /// In lowercase, as OpenAPI spells it.
    pub method: &'static str,
    pub path: &'static str,
    pub summary: &'static str,
    pub auth: AuthLevel,
    pub request: Option<SchemaFn>,
    /// `None` means that the response is plain text.
    pub response: Option<SchemaFn>,
    /// Whether the field `stream` turns the response into events with the same schema.
    pub streams: bool,
    pub handler: MethodRouter<Arc<Server>>,
}

impl Route {
    pub fn get<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<Server>>, summary: &'static str) -> Self {
        let handler = get(handler);
        Self {
            method: "get",
            path,
            summary,
            auth: AuthLevel::Key,
            request: None,
            response: None,
            streams: false,
            handler,
        }
    }

    pub fn post<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<Server>>, summary: &'static str) -> Self {
        Self { method: "post", handler: post(handler.clone()), ..Self::get(path, handler, summary) }
    }

    pub fn delete<T: 'static>(
        path: &'static str,
        handler: impl Handler<T, Arc<Server>>,
        summary: &'static str,
    ) -> Self {
        Self { method: "delete", handler: delete(handler.clone()), ..Self::get(path, handler, summary) }
    }

    pub fn with_request<T: JsonSchema>(self) -> Self {
        Self { request: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    pub fn with_response<T: JsonSchema>(self) -> Self {
        Self { response: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    pub fn streams(self) -> Self {
        Self { streams: true, ..self }
    }

    pub fn with_auth(self, auth: AuthLevel) -> Self {
        Self { auth, ..self }
    }
}
