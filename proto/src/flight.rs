//! The few Arrow Flight calls that a cluster serves.

use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo, HandshakeRequest, HandshakeResponse,
    PollInfo, PutResult, SchemaResult, Ticket,
};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use serde::{Deserialize, Serialize};
use tonic::{Request, Response, Status, Streaming};

/// pyarrow does not split a table's chunks, regardless of their size.
const MAX_FLIGHT_MESSAGE_BYTES: usize = 1 << 30;

pub type FlightMessageStream<T> = BoxStream<'static, Result<T, Status>>;
type FlightReply<T> = Result<Response<T>, Status>;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SplitTicket {
    pub run_id: String,
    pub split: usize,
}

/// A coordinator implements `get_flight_info` and `do_put`; a worker implements `do_get`.
#[tonic::async_trait]
pub trait FlightHandler: Send + Sync + 'static {
    async fn get_flight_info(&self, _descriptor: FlightDescriptor) -> Result<FlightInfo, Status> {
        Err(Status::unimplemented("this is a worker; ask the coordinator"))
    }

    async fn do_put(&self, _messages: Streaming<FlightData>) -> Result<PutResult, Status> {
        Err(Status::unimplemented("this is a worker; write to the coordinator"))
    }

    async fn do_get(&self, _ticket: Ticket) -> Result<FlightMessageStream<FlightData>, Status> {
        Err(Status::unimplemented("this is a coordinator; send DoGet to the location in the ticket's endpoint"))
    }
}

pub struct FlightServiceAdapter<H>(H);

pub fn build_server<H: FlightHandler>(handler: H) -> FlightServiceServer<FlightServiceAdapter<H>> {
    FlightServiceServer::new(FlightServiceAdapter(handler)).max_decoding_message_size(MAX_FLIGHT_MESSAGE_BYTES)
}

fn unimplemented_error<T>() -> FlightReply<T> {
    Err(Status::unimplemented("Tailrace serves GetFlightInfo, DoGet and DoPut"))
}

#[tonic::async_trait]
impl<H: FlightHandler> FlightService for FlightServiceAdapter<H> {
    type HandshakeStream = FlightMessageStream<HandshakeResponse>;
    type ListFlightsStream = FlightMessageStream<FlightInfo>;
    type DoGetStream = FlightMessageStream<FlightData>;
    type DoPutStream = FlightMessageStream<PutResult>;
    type DoExchangeStream = FlightMessageStream<FlightData>;
    type DoActionStream = FlightMessageStream<arrow_flight::Result>;
    type ListActionsStream = FlightMessageStream<ActionType>;

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> FlightReply<FlightInfo> {
        self.0.get_flight_info(request.into_inner()).await.map(Response::new)
    }

    async fn do_get(&self, request: Request<Ticket>) -> FlightReply<Self::DoGetStream> {
        self.0.do_get(request.into_inner()).await.map(Response::new)
    }

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> FlightReply<Self::DoPutStream> {
        self.0.do_put(request.into_inner()).await.map(|result| Response::new(stream::iter([Ok(result)]).boxed()))
    }

    async fn handshake(&self, _: Request<Streaming<HandshakeRequest>>) -> FlightReply<Self::HandshakeStream> {
        unimplemented_error()
    }

    async fn list_flights(&self, _: Request<Criteria>) -> FlightReply<Self::ListFlightsStream> {
        unimplemented_error()
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> FlightReply<PollInfo> {
        unimplemented_error()
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> FlightReply<SchemaResult> {
        unimplemented_error()
    }

    async fn do_exchange(&self, _: Request<Streaming<FlightData>>) -> FlightReply<Self::DoExchangeStream> {
        unimplemented_error()
    }

    async fn do_action(&self, _: Request<Action>) -> FlightReply<Self::DoActionStream> {
        unimplemented_error()
    }

    async fn list_actions(&self, _: Request<Empty>) -> FlightReply<Self::ListActionsStream> {
        unimplemented_error()
    }
}
