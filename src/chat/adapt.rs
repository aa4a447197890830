//! Rewrites a conversation into one that the chat template writes in full. A message that the template can write keeps
//! its text.

use std::collections::HashMap;

use serde_json::Value;

use super::capabilities::Capabilities;
use super::conversation::{Message, Role, append};
use super::tools::{ToolDialect, Tools};

/// `unlisted_tools` are the definitions that the template will not write itself.
pub fn adapt(mut messages: Vec<Message>, unlisted_tools: &[Value], can: &Capabilities, tools: &Tools) -> Vec<Message> {
    if !unlisted_tools.is_empty() {
        let instructions = tools.dialect.instructions(unlisted_tools);
        match messages.iter_mut().take_while(|message| message.role == Role::System).last() {
            Some(system) => append(&mut system.content, "\n\n", &instructions),
            None => messages.insert(0, Message::new(Role::System, instructions)),
        }
    }
    if !can.empty_answers {
        let last = messages.pop();
        messages.retain(|message| message.role != Role::Assistant || has_text(message) || has_calls(message));
        messages.extend(last);
    }
    let first_turn = messages.iter().take_while(|message| message.role == Role::System).count();
    let is_greeting = messages.get(first_turn).is_some_and(|message| message.role == Role::Assistant);
    let lacks_user = can.system && messages.iter().all(|message| message.role != Role::User);
    if (is_greeting && !can.greetings) || (lacks_user && !can.no_user) {
        messages.insert(first_turn, Message::new(Role::User, ""));
    }
    order_results(&mut messages);
    if !can.any_call_ids {
        shorten_call_ids(&mut messages);
    }
    write_calls(&mut messages, can, tools);
    let mut messages = replace_roles(messages, can, tools.dialect);
    if !can.lasting_system {
        move_system_to_last_question(&mut messages);
    }
    messages
}

fn has_text(message: &Message) -> bool {
    !message.content.trim().is_empty()
}

fn has_calls(message: &Message) -> bool {
    !message.tool_calls.is_empty()
}

/// Puts the results of a turn's calls in the order of those calls, because most templates write no ids.
fn order_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let Some((caller, results)) = turn.split_first_mut() else { continue };
        let places = HashMap::<_, _>::from_iter(caller.tool_calls.iter().map(|call| &call.id).zip(0_usize..));
        let place = |result: &Message| places.get(result.tool_call_id.as_ref()?).copied();
        if results.iter().all(|result| place(result).is_some()) {
            results.sort_by_key(place);
        }
    }
}

/// Appends to a turn's content those calls that the template would not write, or not together with that content.
fn write_calls(messages: &mut [Message], can: &Capabilities, tools: &Tools) {
    let mut last_role = None;
    for message in messages {
        let joins_answer = last_role.replace(message.role) == Some(Role::Assistant) && !can.repeated_roles;
        tools.prepare_calls(&mut message.tool_calls);
        let template_writes_them = can.calls
            && (can.parallel_calls || message.tool_calls.len() == 1)
            && (can.text_with_calls || !(has_text(message) || joins_answer));
        if has_calls(message) && !template_writes_them {
            let calls = std::mem::take(&mut message.tool_calls);
            message.add_text(&tools.dialect.write_calls(&calls));
        }
    }
}

/// Gives each message a role that the template takes in its place, and joins the turns that must not follow each other.
fn replace_roles(messages: Vec<Message>, can: &Capabilities, dialect: ToolDialect) -> Vec<Message> {
    let (mut adapted, mut is_leading, mut last_role) = (Vec::<Message>::with_capacity(messages.len()), true, None);
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let role = message.role;
        is_leading &= role == Role::System;
        match role {
            Role::System if (if is_leading { can.system } else { can.later_system }) => {}
            // Templates drop the thinking before the user's last turn, so a new such turn would change the earlier
            // ones.
            Role::System if adapted.last().is_some_and(|last| last.role == Role::Tool) => message.role = Role::Tool,
            Role::System => message.role = Role::User,
            Role::Tool if !can.results => {
                let is_last = messages.peek().is_none_or(|next| next.role != Role::Tool);
                message = Message::new(Role::User, dialect.write_result(&message.content, is_last));
            }
            _ => {}
        }
        let follows_result = last_role.replace(role) == Some(Role::Tool);
        let separator = match message.role {
            Role::System if is_leading && !can.leading_systems => Some("\n\n"),
            Role::Tool if role == Role::System => Some("\n\n"),
            Role::User if role == Role::Tool && follows_result => Some("\n"),
            Role::User | Role::Assistant if !can.repeated_roles => Some("\n\n"),
            _ => None,
        };
        match (separator, adapted.last_mut()) {
            (Some(separator), Some(last)) if last.role == message.role && !has_calls(last) => {
                append(&mut last.content, separator, &message.content);
                (last.reasoning, last.tool_calls) = (last.reasoning.take().or(message.reasoning), message.tool_calls);
            }
            _ => adapted.push(message),
        }
    }
    adapted
}

/// Mistral's older templates write the system message into the user's turn, but only if no other turn follows that.
fn move_system_to_last_question(messages: &mut Vec<Message>) {
    let question = messages.iter().rposition(|message| message.role == Role::User);
    if let Some(at) = question.filter(|&at| at + 1 < messages.len() && messages[0].role == Role::System) {
        let mut content = messages.remove(0).content;
        append(&mut content, "\n\n", &messages[at - 1].content);
        messages[at - 1].content = content;
    }
}

/// Numbers the ids that are not nine letters and digits in the order of their appearance, so that the prompt does not
/// depend on the client's ids, and a later turn keeps the numbers.
fn shorten_call_ids(messages: &mut [Message]) {
    let mut numbers = HashMap::new();
    for message in messages {
        let result_id = (message.role == Role::Tool).then(|| message.tool_call_id.get_or_insert_default());
        for id in message.tool_calls.iter_mut().map(|call| &mut call.id).chain(result_id) {
            if id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                let next = numbers.len() + 1;
                *id = format!("{:09}", numbers.entry(std::mem::take(id)).or_insert(next));
            }
        }
    }
}
