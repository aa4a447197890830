//! Finds out what a chat template can write, by rendering small conversations with it.

use serde_json::{Map, Value, json};

use super::conversation::{Message, Role, Tool, ToolCall};
use super::template::Template;

const FIRST: &str = "probe_first";
const SECOND: &str = "probe_second";
/// The only kind of call id that Mistral's templates take.
const SHORT_ID: &str = "probe0001";

/// Each flag tells whether that part of a conversation reaches the prompt. The default is a template that takes only
/// alternating turns of the user and the assistant.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    pub system: bool,
    /// The system message of a conversation that does not end with the user's turn.
    pub lasting_system: bool,
    /// Several system messages at the start.
    pub leading_systems: bool,
    /// A system message after other turns, in its place.
    pub later_system: bool,
    /// Two turns of the user in a row.
    pub repeated_roles: bool,
    /// A turn of the assistant before the user's first.
    pub greetings: bool,
    /// A conversation in which the user has no turn.
    pub no_user: bool,
    /// A turn of the assistant without text or calls.
    pub empty_answers: bool,
    pub tools: bool,
    pub calls: bool,
    /// The text of a turn that has calls.
    pub text_with_calls: bool,
    pub parallel_calls: bool,
    /// Results, in a form that differs from the user's turns.
    pub results: bool,
    /// Call ids other than nine letters and digits.
    pub any_call_ids: bool,
}

/// What a template wrote while it was probed.
pub struct Samples {
    /// The generation prompt, or if it is empty, what follows the user's text.
    pub generation_prompt: String,
    pub all_text: String,
}

impl Capabilities {
    /// `variables` are those that every request passes to the template.
    pub fn probe(template: &Template, variables: &Map<String, Value>) -> (Self, Samples) {
        let mut all_text = String::new();
        let mut render = |messages: &[&Message], tools: Value, add_generation_prompt: bool| {
            let mut variables = variables.clone();
            variables.extend([
                ("messages".into(), messages.iter().map(|message| message.to_value()).collect()),
                ("tools".into(), tools),
                ("documents".into(), Value::Null),
                ("add_generation_prompt".into(), add_generation_prompt.into()),
            ]);
            let text = template.render(&variables).unwrap_or_default();
            all_text += &text;
            text
        };
        let says = |role, text| Message::new(role, text);
        let (question, asking) = (says(Role::User, "probe_question"), says(Role::User, FIRST));
        let [unanswered, prompt] = [false, true].map(|is_open| render(&[&asking], Value::Null, is_open));
        let added = prompt.strip_prefix(&unanswered).filter(|added| !added.trim().is_empty());
        let generation_prompt = added.or_else(|| Some(prompt.rsplit_once(FIRST)?.1)).unwrap_or_default();

        let properties = json!({ "text": { "type": "string", "description": "probe_parameter" } });
        let parameters =
            json!({ "type": "object", "properties": properties, "required": ["text"] }).as_object().cloned();
        let tool = Tool { name: "probe".into(), description: Some("probe_tool".into()), parameters, ..Tool::default() };
        let tools = json!([tool.into_value()]);
        let result = |id: &str| Message { tool_call_id: Some(id.into()), ..says(Role::Tool, "probe_result") };
        let [as_result, as_text] = [result(SHORT_ID), says(Role::User, "probe_result")]
            .map(|last| render(&[&question, &says(Role::Assistant, FIRST), &last], tools.clone(), true));
        let marks_results = as_result.is_empty() || as_result != as_text;
        let mut shows = |messages: &[&Message], has_tools: bool, texts: &[&str]| {
            let prompt = render(messages, if has_tools { tools.clone() } else { Value::Null }, true);
            texts.iter().try_fold(0, |from, text| Some(from + prompt[from..].find(text)?)).is_some()
        };
        let calling = |id: &str, texts: &[&str]| {
            let arguments = |text: &str| Map::from_iter([("text".into(), text.into())]);
            let call = |text: &&str| ToolCall { id: id.into(), name: "probe".into(), arguments: arguments(text) };
            Message { tool_calls: texts.iter().map(call).collect(), ..says(Role::Assistant, "") }
        };
        let (system, later, answer) =
            (says(Role::System, FIRST), says(Role::System, SECOND), says(Role::Assistant, "."));
        let (call, answered) = (calling(SHORT_ID, &[FIRST]), result(SHORT_ID));
        let explained_call = Message { content: SECOND.into(), ..call.clone() };
        let calls = shows(&[&question, &call, &answered], true, &[FIRST]);
        let takes_long_id = shows(&[&question, &calling("call_1", &[FIRST]), &result("call_1")], true, &[FIRST]);
        // After a result, R1's template expects the model to go on within the turn of the call that it has dropped.
        let after_result = if calls { "" } else { generation_prompt.trim() };
        let capabilities = Self {
            system: shows(&[&system, &question], false, &[FIRST]),
            lasting_system: shows(&[&system, &question, &answer], false, &[FIRST]),
            leading_systems: shows(&[&system, &later, &question], false, &[FIRST, SECOND]),
            later_system: shows(
                &[&question, &says(Role::Assistant, FIRST), &later, &question],
                false,
                &[FIRST, SECOND],
            ),
            repeated_roles: shows(&[&asking, &says(Role::User, SECOND)], false, &[FIRST, SECOND]),
            greetings: shows(&[&answer, &asking], false, &[FIRST]),
            no_user: shows(&[&system], false, &[FIRST]),
            empty_answers: shows(&[&question, &says(Role::Assistant, ""), &asking], false, &[FIRST]),
            text_with_calls: shows(&[&question, &explained_call, &answered], true, &[SECOND]),
            tools: shows(&[&question], true, &["probe_tool"]),
            parallel_calls: shows(
                &[&question, &calling(SHORT_ID, &[FIRST, SECOND]), &answered, &answered],
                true,
                &[FIRST, SECOND],
            ),
            results: marks_results && shows(&[&question, &call, &answered], true, &["probe_result", after_result]),
            any_call_ids: takes_long_id || !calls,
            calls,
        };
        (capabilities, Samples { generation_prompt: generation_prompt.into(), all_text })
    }
}
